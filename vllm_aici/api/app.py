"""The routes that every back end serves."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from vllm_aici import __version__, config
from vllm_aici.api import modules, playground, run
from vllm_aici.api.auth import current_caller
from vllm_aici.api.rollout import Rollout
from vllm_aici.api.service import Service
from vllm_aici.errors import RETRY_HEADERS, Refusal


def add_routes(app: FastAPI, service: Service, rollout: Rollout) -> None:
    @app.get("/v1/controllers/info")
    async def info() -> dict[str, Any]:
        engine = await service.describe()
        limits = msgspec.structs.asdict(engine.config)
        for private in "store", "controllers", "presets", "admin_key":
            del limits[private]
        return {
            "versions": {"vllm_aici": __version__, **engine.versions},
            "model": engine.model,
            "limits": {
                **limits,
                "max_model_len": engine.max_model_len,
                "max_program_bytes": config.MAX_PROGRAM_BYTES,
                "max_upload_bytes": config.MAX_UPLOAD_BYTES,
                "max_variable_bytes": config.MAX_VARIABLE_BYTES,
                "max_log_bytes": config.MAX_LOG_BYTES,
                "max_stack_entries": config.MAX_STACK_ENTRIES,
            },
            "sandbox": engine.layers,
            "modules": engine.modules,
        }

    @app.get("/v1/controllers/presets")
    async def presets() -> dict[str, Any]:
        return rollout.describe(current_caller.get())

    app.include_router(run.router(service, rollout))
    app.include_router(modules.router(rollout.registry))
    app.include_router(playground.router())
    app.add_exception_handler(Refusal, _refuse)


def _refuse(request: Request, refusal: Any) -> JSONResponse:
    headers = RETRY_HEADERS if refusal.status == 429 else None
    return JSONResponse({"message": str(refusal)}, refusal.status, headers)

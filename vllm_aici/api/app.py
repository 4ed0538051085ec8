"""Adds the plugin's routes to vLLM's application."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from vllm import envs

from vllm_aici.api import modules, playground, run
from vllm_aici.api.auth import KeyMiddleware
from vllm_aici.api.service import Service
from vllm_aici.config import Config
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry


def attach(app: FastAPI, config: Config) -> None:
    registry = Registry(config)
    registry.install_folder()
    app.state.aici = service = Service(registry)
    app.get("/v1/controllers/info")(service.info)
    for router in run.router(service), modules.router(registry), playground.router():
        app.include_router(router)
    app.add_exception_handler(Refusal, _refuse)

    # vLLM adds its own middleware after this, and whatever is added last runs first.
    build = app.build_middleware_stack
    api_keys = [key for key in app.state.args.api_key or [envs.VLLM_API_KEY] if key]
    app.build_middleware_stack = lambda: KeyMiddleware(build(), config.admin_key, api_keys)  # type: ignore[method-assign]


def _refuse(request: Request, refusal: Any) -> JSONResponse:
    return JSONResponse({"message": str(refusal)}, refusal.status)

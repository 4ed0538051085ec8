"""The routes that store, tag and delete controllers."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from vllm_aici.api.auth import current_caller
from vllm_aici.api.bodies import read_body, read_json
from vllm_aici.config import MAX_UPLOAD_BYTES, MIB
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry
from vllm_aici.registry.builder import MAX_JOBS

MAX_PENDING_UPLOADS = 16  # each holds its body in memory
MAX_PENDING_DESCRIPTIONS = 64
Json = dict[str, Any]


class TagRequest(msgspec.Struct):
    module_id: str
    tags: list[str]


def router(registry: Registry) -> APIRouter:
    routes = APIRouter()
    # Threads of their own, so that slow compilations cannot take up those that vLLM uses.
    uploaders = ThreadPoolExecutor(MAX_JOBS, thread_name_prefix="aici-upload")
    pending = asyncio.Semaphore(MAX_PENDING_UPLOADS)
    # One thread, so that descriptions leave a job slot for uploads.
    describer = ThreadPoolExecutor(1, thread_name_prefix="aici-describe")
    describing = asyncio.Semaphore(MAX_PENDING_DESCRIPTIONS)

    @routes.post("/v1/controllers")
    async def upload(request: Request, filename: str = "", stackable: bool = False) -> Json:
        caller = current_caller.get()
        registry.check_may_upload(caller)  # before the body is read
        if pending.locked():
            raise Refusal(f"{MAX_PENDING_UPLOADS} uploads are in progress; try again later", 429)
        async with pending:
            data = await read_body(request, MAX_UPLOAD_BYTES, "the upload")
            started = time.monotonic()
            module_id, module = await asyncio.get_running_loop().run_in_executor(
                uploaders, partial(registry.upload, data, filename, caller, stackable)
            )
        return {
            "module_id": module_id,
            "wasm_size": module.wasm_size,
            "compiled_size": module.compiled_size,
            "time": round((time.monotonic() - started) * 1000),
        }

    @routes.post("/v1/controllers/tags")
    async def set_tags(request: Request) -> Json:
        asked = await read_json(request, MIB, TagRequest)
        caller = current_caller.get()
        tags = await asyncio.to_thread(registry.tag, asked.module_id, asked.tags, caller)
        return {"tags": msgspec.to_builtins(tags)}

    @routes.delete("/v1/controllers/tags/{name:path}")
    async def untag(name: str) -> Json:
        tag = await asyncio.to_thread(registry.untag, name, current_caller.get())
        return {"tags": [msgspec.to_builtins(tag)]}

    @routes.delete("/v1/controllers/{module}")
    async def delete(module: str) -> Json:
        module_id, is_gone = await asyncio.to_thread(registry.delete, module, current_caller.get())
        return {"module_id": module_id, "deleted": is_gone}

    @routes.get("/v1/controllers/tags")
    async def list_tags() -> Json:
        return {"tags": msgspec.to_builtins(await asyncio.to_thread(registry.tags))}

    @routes.get("/v1/controllers/describe/{name:path}")
    async def describe(name: str) -> Json:
        if describing.locked():
            raise Refusal(f"{MAX_PENDING_DESCRIPTIONS} descriptions are pending; try again", 429)
        async with describing:
            description = await asyncio.get_running_loop().run_in_executor(
                describer, partial(registry.describe, name, current_caller.get())
            )
        return msgspec.to_builtins(description)

    return routes

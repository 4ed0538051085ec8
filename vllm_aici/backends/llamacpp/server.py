"""The server of `aici serve`: the shared routes and OpenAI's, on llama.cpp."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import prometheus_client
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from msgspec.structs import replace

from vllm_aici.api.app import add_routes
from vllm_aici.api.auth import KeyMiddleware, require_key
from vllm_aici.api.metrics import Metrics
from vllm_aici.api.rollout import Rollout
from vllm_aici.backends.llamacpp import openai
from vllm_aici.backends.llamacpp.engine import Engine
from vllm_aici.backends.llamacpp.options import LlamaOptions
from vllm_aici.backends.llamacpp.service import LlamaService
from vllm_aici.config import Config, default_store
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry


def serve(
    path: Path, options: LlamaOptions, config: Config, host: str, port: int, api_keys: list[str]
) -> None:
    """Return after SIGINT or SIGTERM."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # What can fail quickly comes before the model's loading.
    with socket.create_server((host, port), family=family) as listener:
        port = listener.getsockname()[1]
        config = replace(config, store=config.store or default_store(port))
        registry = Registry(config)
        registry.install_folder()
        rollout = Rollout(registry)
        with contextlib.closing(Engine(path, options, config)) as engine:
            service = LlamaService(engine, options.served_model_name or path.stem)
            app = _app(service, rollout, api_keys, _is_loopback(host))
            settings = uvicorn.Config(
                KeyMiddleware(app, config.admin_key, api_keys),
                log_level="warning",
                timeout_graceful_shutdown=5,
            )
            shown = f"[{host}]" if family == socket.AF_INET6 else host
            root = f"http://{shown}:{port}"
            print(
                f"Serving {service.name} at {root}/v1/, with the playground at {root}/aici",
                file=sys.stderr,
            )
            logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s")
            logging.getLogger("vllm_aici").setLevel(logging.INFO)
            with contextlib.closing(rollout):
                _Server(settings, engine).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.stop_runs()
        await super().shutdown(sockets)


def _app(service: LlamaService, rollout: Rollout, api_keys: list[str], local: bool) -> FastAPI:
    async def guard(request: Request) -> None:
        if not api_keys:
            _refuse_other_sites(request, local)
        elif request.scope["route"].path.split("/")[1] not in ("health", "metrics", "aici"):
            require_key()

    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    engine, metrics, started = service.engine, Metrics(service.name), int(time.time())
    usage = prometheus_client.Gauge(
        "vllm:kv_cache_usage_perc", "The share of the cache that live sequences hold, from 0 to 1."
    )

    def record() -> None:
        metrics.record(0, engine.host.supervisor.gauges(), engine.context.counts)
        engine.context.counts.clear()
        usage.set(engine.model.batcher.cache.usage)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if engine.is_alive else 503)

    @app.get("/metrics")
    async def scrape() -> Response:
        await asyncio.wrap_future(engine.call(record))
        text = prometheus_client.generate_latest()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        shared = {"object": "model", "created": started, "owned_by": "aici"}
        shared["max_model_len"] = engine.context.max_model_len
        names = service.name, *rollout.presets.table.presets
        return {"object": "list", "data": [{"id": name, **shared} for name in names]}

    context = engine.context
    rollout.start(metrics, context.vocabulary, context.max_model_len, service.name.__eq__)
    add_routes(app, service, rollout)
    app.include_router(openai.router(service, rollout))
    return app


def _refuse_other_sites(request: Request, local: bool) -> None:
    """With no key, any web page that the user opens could otherwise run programs here."""
    host = request.headers.get("host", "")
    if request.headers.get("origin", f"://{host}").partition("://")[2] != host:
        raise Refusal("a page from another site may call only a server that has an --api-key", 403)
    with contextlib.suppress(ValueError):
        if not local or _is_loopback(urlsplit(f"//{host}").hostname or ""):
            return
    raise Refusal("call this server localhost or 127.0.0.1, or give it an --api-key", 403)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

"""Adds the plugin's routes to vLLM's application."""

from fastapi import FastAPI
from vllm import envs
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from vllm_aici.api.app import add_routes
from vllm_aici.api.auth import KeyMiddleware
from vllm_aici.api.exchange import ExchangeMiddleware
from vllm_aici.api.rollout import Rollout
from vllm_aici.backends.vllm.api_server.chat_format import keep_template_kwargs
from vllm_aici.backends.vllm.api_server.overload import OverloadMiddleware
from vllm_aici.backends.vllm.api_server.presets import list_as_models
from vllm_aici.backends.vllm.api_server.service import VllmService
from vllm_aici.config import Config
from vllm_aici.registry import Registry
from vllm_aici.wrapping import wrap


def attach(app: FastAPI, config: Config) -> None:
    registry = Registry(config)
    registry.install_folder()
    api_keys = [key for key in app.state.args.api_key or [envs.VLLM_API_KEY] if key]
    rollout = Rollout(registry)
    app.state.aici = service = VllmService(rollout, needs_key=bool(api_keys))
    add_routes(app, service, rollout)
    list_as_models(app, rollout.presets)
    app.add_middleware(OverloadMiddleware)
    app.add_middleware(ExchangeMiddleware, presets=rollout.presets)
    wrap(OpenAIServingChat, "_engine_reasoning_kwargs", keep_template_kwargs)

    # vLLM adds its own middleware after this, and whatever is added last runs first.
    build = app.build_middleware_stack
    app.build_middleware_stack = lambda: KeyMiddleware(build(), config.admin_key, api_keys)  # type: ignore[method-assign]

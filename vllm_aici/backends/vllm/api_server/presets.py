"""Serves the operator's presets as models."""

from typing import Any

from fastapi import FastAPI

from vllm_aici.api.exchange import current_exchange
from vllm_aici.registry.presets import Presets


def serve_as_models(models: Any, presets: Presets) -> None:
    """`models` is the `OpenAIServingModels` that every route asks about a request's model."""
    is_base_model, model_name = models.is_base_model, models.model_name

    # vLLM accepts a preset's name only here, so no request can give one and not get its stack.
    def is_served(name: str) -> bool:
        if (exchange := current_exchange.get()) and name in exchange.table.presets:
            exchange.name_preset(name)
            return True
        return is_base_model(name)

    def name_in_reply(*args: Any, **kwargs: Any) -> str:
        exchange = current_exchange.get()
        return (exchange and exchange.named_preset) or model_name(*args, **kwargs)

    models.is_base_model, models.model_name = is_served, name_in_reply


def list_as_models(app: FastAPI, presets: Presets) -> None:
    """vLLM lets a plugin's route take the place of its own."""

    @app.get("/v1/models")
    async def show_available_models() -> Any:
        listed = await app.state.openai_serving_models.show_available_models()
        base = listed.data[0]
        for name in presets.table.presets:
            listed.data.append(base.model_copy(update={"id": name, "parent": base.id}))
        return listed.model_dump()

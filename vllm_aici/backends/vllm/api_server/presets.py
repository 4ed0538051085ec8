"""Serves the operator's presets as models."""

from collections.abc import Collection
from typing import Any

from vllm_aici.api.exchange import current_exchange
from vllm_aici.config import flag


def serve_as_models(models: Any, presets: Collection[str]) -> None:
    """`models` is the `OpenAIServingModels` that every route asks about a request's model."""
    is_base_model, model_name = models.is_base_model, models.model_name
    show_available_models = models.show_available_models
    for name in presets:
        if is_base_model(name) or name in models.lora_requests:
            raise ValueError(f"{flag('presets')}: {name!r} is already the name of a model")

    # vLLM accepts a preset's name only here, so no request can give one and not get its stack.
    def is_served(name: str) -> bool:
        if name in presets and (exchange := current_exchange.get()):
            exchange.preset, exchange.names_preset = name, True
            return True
        return is_base_model(name)

    def name_in_reply(*args: Any, **kwargs: Any) -> str:
        exchange = current_exchange.get()
        if exchange and exchange.names_preset:
            return exchange.preset
        return model_name(*args, **kwargs)

    async def list_all() -> Any:
        listed = await show_available_models()
        base = listed.data[0]
        listed.data += [base.model_copy(update={"id": name, "parent": base.id}) for name in presets]
        return listed

    models.is_base_model, models.model_name = is_served, name_in_reply
    models.show_available_models = list_all

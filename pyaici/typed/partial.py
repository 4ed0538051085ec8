"""A typed program's result while the model is still writing it."""

import typing
from typing import Any

import pydantic
import pydantic_core

from pyaici.results import Transcript
from vllm_aici.controller.api.typed.values import RESULT_OFFSET


def partial_result(kind: Any, transcript: Transcript) -> Any:
    """`None` until the result has begun. Nothing is validated, and a field to come is `None`."""
    result = transcript.result()
    if RESULT_OFFSET not in result.variables:
        return None
    text = result.forks[0].text.encode()[int(result.variables[RESULT_OFFSET]) :]
    try:
        return _construct(kind, pydantic_core.from_json(text, allow_partial="trailing-strings"))
    except ValueError:  # not begun, or other text follows it
        return None


def _construct(kind: Any, data: Any) -> Any:
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel) and isinstance(data, dict):
        values = {
            name: _construct(field.annotation, data.get(field.alias or name))
            for name, field in kind.model_fields.items()
        }
        return kind.model_construct(**values)
    inner = [argument for argument in typing.get_args(kind) if argument is not type(None)]
    if isinstance(data, list) and typing.get_origin(kind) in (list, set, frozenset):
        return [_construct(inner[0] if inner else Any, item) for item in data]
    return _construct(inner[0], data) if len(inner) == 1 else data

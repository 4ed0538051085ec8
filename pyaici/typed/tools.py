"""Python functions as the tools that answer a controller's `ask`."""

import inspect
from typing import Any

import pydantic
import pydantic_core

from vllm_aici.controller.api.typed.values import summarize


class Tools:
    """Pass it as `on_ask`. It answers `{"name": ..., "arguments": {...}}` with a function's value.

    A call that does not fit is answered with `{"error": ...}`, so that the model can try again.
    """

    def __init__(self, *functions: Any) -> None:
        self._functions = {function.__name__: function for function in functions}
        if len(self._functions) < len(functions):
            raise ValueError("two tools have the same name")
        #: OpenAI's function objects, for a chat template and for the `tools` controller.
        self.schemas: list[dict[str, Any]] = [
            {
                "name": name,
                "description": inspect.getdoc(function) or "",
                "parameters": pydantic.TypeAdapter(function).json_schema(),
            }
            for name, function in self._functions.items()
        ]
        self._parsers = {name: _parser(function) for name, function in self._functions.items()}

    def __call__(self, call: Any) -> Any:
        name = call.get("name") if isinstance(call, dict) else None
        if not isinstance(name, str) or name not in self._functions:
            return {"error": f"name one of the tools: {', '.join(self._functions)}"}
        try:
            given = pydantic_core.to_json(call.get("arguments", {}))
            args, kwargs = self._parsers[name].validate_json(given)
        except pydantic.ValidationError as error:
            return {"error": summarize(error)}
        value = self._functions[name](*args, **kwargs)
        if inspect.isawaitable(value):
            return _finish(value)
        return pydantic_core.to_jsonable_python(value)


def _parser(function: Any) -> pydantic_core.SchemaValidator:
    """Validates the arguments without the call, so that a tool's own errors stay its own."""
    schema: Any = pydantic.TypeAdapter(function).core_schema
    if schema["type"] == "definitions":
        return pydantic_core.SchemaValidator(
            {**schema, "schema": schema["schema"]["arguments_schema"]}
        )
    return pydantic_core.SchemaValidator(schema["arguments_schema"])


async def _finish(awaitable: Any) -> Any:
    return pydantic_core.to_jsonable_python(await awaitable)

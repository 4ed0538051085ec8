"""Rebuilds a shipped function inside the sandbox, and runs it as the controller.

Stored modules call `serve`, so its name and its steps must keep their meaning. A step's value is
known by the step's number. Namespaces have numbers of their own.

    ("define", namespace, name, filename, first line, source, lazy annotations)
    ("bind", namespace, name, step)
    ("import", module)
    ("namespace", namespace)
    ("unpickle", data)    a persistent id is a step, a name in `pyaici.server`, or a set's parts
"""

import __future__

import importlib
import io
import linecache
import pickle
import sys
import typing
from types import ModuleType
from typing import Any

import pydantic

import pyaici.server as aici
from pyaici.typed.dumping import dump
from vllm_aici.controller.api.typed.values import summarize
from vllm_aici.controller.session import current
from vllm_aici.errors import ControllerError


class _Example(pydantic.BaseModel):
    """The zygote imports this module, and so does Pydantic's own late imports for every guest."""

    name: typing.Annotated[str, aici.Quote(), pydantic.Field(max_length=9)] | None


pydantic.TypeAdapter(_Example).json_schema()


def serve(entry: int, steps: list[tuple[Any, ...]]) -> None:
    values: list[Any] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, tuple):
                return key[0](key[1])
            return values[key] if isinstance(key, int) else getattr(aici, key)

    for step in steps:
        match step:
            case "define", namespace, name, *place:
                _define(_namespace(namespace), *place)
                value = getattr(_namespace(namespace), name)
            case "bind", namespace, name, number:
                value = vars(_namespace(namespace))[name] = values[number]
            case "import", name:
                value = importlib.import_module(name)
            case "namespace", namespace:
                value = _namespace(namespace)
            case "unpickle", data:
                value = Unpickler(io.BytesIO(data)).load()
            case _:
                raise ControllerError("this program was made by a newer pyaici than the server's")
        values.append(value)
    aici.log_level = 0
    aici.start(_run(values[entry]))


async def _run(function: Any) -> None:
    await aici.GetPrompt()
    kind = typing.get_type_hints(function, include_extras=True).get("return", Any)
    current().result_type = kind
    try:
        # Validating a function's arguments calls it.
        coroutine = pydantic.TypeAdapter(function).validate_json(aici.get_arg().strip() or "{}")
    except pydantic.ValidationError as error:
        raise ControllerError(f"invalid controller argument: {summarize(error)}") from None
    value = await coroutine
    aici.set_result(dump(pydantic.TypeAdapter(kind), value))


def _namespace(number: int) -> ModuleType:
    # Pydantic and dataclasses look a class's module up by name.
    return sys.modules.setdefault(f"shipped_{number}", ModuleType(f"shipped_{number}"))


def _define(module: ModuleType, filename: str, first: int, text: str, lazy: bool) -> None:
    entry = linecache.cache.get(filename, ())
    lines = list(entry[2]) if len(entry) == 4 else []
    own = [line + "\n" for line in text.removesuffix("\n").split("\n")]
    lines += ["\n"] * (first - 1 + len(own) - len(lines))
    for index, line in enumerate(own, first - 1):
        if index >= first or line != "if True:\n":
            lines[index] = line
    linecache.cache[filename] = (0, None, lines, filename)
    current().link.shipped_files.add(filename)
    flags = __future__.annotations.compiler_flag * lazy
    exec(compile("\n" * (first - 1) + text, filename, "exec", flags, True), vars(module))

"""Calls between JavaScript and Python. lib/bridge.js is the other half.

A call is `[name, arguments, keywords]` and its reply `[value, error]`, both as JSON text. A value
that JSON lacks travels as `{TAG: [kind, payload]}`. Python objects stay here, under a handle, until
JavaScript drops its last reference.
"""

import inspect
import itertools
import json
import math
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from vllm_aici.controller import api as aici
from vllm_aici.errors import ControllerError
from vllm_aici.generation import tokenset
from vllm_aici.runtimes.javascript.adapters import ADAPTERS

TAG = "\0"


class Stopped(BaseException):
    """A step had no branches, which ends the fork."""


class _Thrown(Exception):
    """A JavaScript callback threw. The value waits on that side."""


class Bridge:
    def __init__(self, call_back: Callable[[int, str], str]) -> None:
        # Python exceptions cannot unwind QuickJS. One that ends the fork is kept here instead, and
        # every call fails until the current job returns.
        self.fatal: BaseException | None = None
        self._call_back = call_back
        self._objects: dict[int, object] = {}
        self._handles = itertools.count()

    def call(self, request: str) -> str:
        try:
            if self.fatal is None:
                return json.dumps([self._encode(self._perform(request)), None])
        except (ControllerError, MemoryError) as error:
            self.fatal = error
        except Exception as error:
            return json.dumps([None, [type(error).__name__, str(error)]])
        except BaseException as error:
            self.fatal = error
        return '[null, ["Error", "this fork has ended"]]'

    def release(self, handle: int) -> None:
        del self._objects[handle]

    def _perform(self, request: str) -> object:
        name, arguments, keywords = json.loads(request, object_hook=self._decode)
        result = (ADAPTERS.get(name) or getattr(aici, name))(*arguments, **keywords)
        return _finish(result) if inspect.iscoroutine(result) else result

    def _decode(self, value: dict[str, Any]) -> object:
        match value.get(TAG):
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["number", text]:
                return float(text)
            case ["map", entries]:
                return dict(entries)
            case ["handle", handle]:
                return self._objects[handle]
            case ["function", number]:
                return lambda *arguments: self._invoke(number, arguments)
            case ["tokens", digits]:
                tokens = aici.TokenSet()
                tokens.add_mask(bytes.fromhex(digits))
                return tokens
        return value

    def _encode(self, value: object) -> object:
        match value:
            case float() if not math.isfinite(value):
                return {TAG: ["number", json.dumps(value)]}
            case None | int() | float() | str():
                return value
            case list() | tuple():
                return [self._encode(item) for item in value]
            case bytes():
                return {TAG: ["bytes", value.hex()]}
            case tokenset.TokenSet():
                return {TAG: ["bytes", value.bits.hex()]}
            case msgspec.Struct():
                fields = msgspec.structs.asdict(value).items()
                return {TAG: ["record", [[name, self._encode(item)] for name, item in fields]]}
        handle = next(self._handles)
        self._objects[handle] = value
        return {TAG: ["handle", handle]}

    def _invoke(self, number: int, arguments: tuple[object, ...]) -> object:
        reply = self._call_back(number, json.dumps(self._encode(arguments)))
        if self.fatal:
            raise self.fatal
        value, thrown = json.loads(reply, object_hook=self._decode)
        if thrown:
            raise _Thrown
        return value


def _finish(coroutine: Awaitable[object]) -> object:
    """Once the prompt is there, a coroutine of `pyaici.server` suspends only to stop the fork."""
    try:
        next(coroutine.__await__())
    except StopIteration as done:
        return done.value
    raise Stopped

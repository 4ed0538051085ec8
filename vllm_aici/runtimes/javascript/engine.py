"""QuickJS with ES modules and with a report of unhandled rejections.

`_quickjs` wraps neither, though the engine inside it has both. So these two hooks are set through
the engine's C API, which the extension exports. That gives programs the language's own module
semantics, and stacks with their own file names and lines. It depends on two things that the pinned
range of `quickjs-ng` keeps: a `Context` starts with its runtime and context pointers, and a
`JSValue` is two 64-bit words.
"""

import ctypes
import json
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import _quickjs

from vllm_aici.errors import ControllerError

_EVAL_SCRIPT = 0
_COMPILE_MODULE = 1 | 1 << 5  # JS_EVAL_TYPE_MODULE | JS_EVAL_FLAG_COMPILE_ONLY
_TAG_EXCEPTION = 6


class _Value(ctypes.Structure):
    _fields_ = (("pointer", c_void_p), ("tag", c_int64))


_Loader = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_void_p)
_Tracker = ctypes.CFUNCTYPE(None, c_void_p, _Value, _Value, c_bool, c_void_p)

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "JS_Eval": (_Value, c_void_p, c_char_p, c_size_t, c_char_p, c_int),
    "JS_Call": (_Value, c_void_p, _Value, _Value, c_int, POINTER(_Value)),
    "JS_FreeValue": (None, c_void_p, _Value),
    "JS_SetModuleLoaderFunc": (None, c_void_p, c_void_p, _Loader, c_void_p),
    "JS_SetHostPromiseRejectionTracker": (None, c_void_p, _Tracker, c_void_p),
}
_LIBRARY = ctypes.CDLL(_quickjs.__file__)  # loaded now, since the jail has no files


class Engine:
    """A context in which `import` gets its sources from `find_module`.

    `find_module` raises `LookupError` with the message for the program. A rejection calls the
    global `__rejected(promise, reason)`, and a handler that comes later `__handled(promise)`.
    """

    def __init__(self, find_module: Callable[[str], bytes]) -> None:
        self.context = _quickjs.Context()
        self._find_module = find_module
        self._api = _bind()
        runtime, self._pointer = (c_void_p * 2).from_address(
            id(self.context) + object.__basicsize__
        )
        self._hooks = _Loader(self._load), _Tracker(self._track)  # C holds no reference to them
        self._api.JS_SetModuleLoaderFunc(runtime, None, self._hooks[0], None)
        self._api.JS_SetHostPromiseRejectionTracker(runtime, self._hooks[1], None)

    def _load(self, context: int, name: bytes, opaque: int) -> int | None:
        """Return the compiled module, or nothing with an exception pending in the context."""
        try:
            source = self._find_module(name.decode(errors="replace"))
        except LookupError as error:
            self._eval(f"throw new ReferenceError({json.dumps(error.args[0])})".encode())
            return None
        module = self._eval(source, name, _COMPILE_MODULE)
        if module.tag == _TAG_EXCEPTION:
            return None
        self._api.JS_FreeValue(context, module)  # the context keeps a reference of its own
        return module.pointer

    def _track(
        self, context: int, promise: _Value, reason: _Value, handled: bool, opaque: int
    ) -> None:
        hook = self._eval(b"__handled" if handled else b"__rejected")
        if hook.tag != _TAG_EXCEPTION:  # as it is when memory or stack has run out
            self._api.JS_Call(context, hook, hook, 2, (_Value * 2)(promise, reason))
            self._api.JS_FreeValue(context, hook)

    def _eval(self, source: bytes, name: bytes = b"<input>", flags: int = _EVAL_SCRIPT) -> _Value:
        return self._api.JS_Eval(self._pointer, source, len(source), name, flags)


def _bind() -> ctypes.CDLL:
    for name, (result, *parameters) in _SIGNATURES.items():
        if ctypes.sizeof(c_void_p) != 8 or not hasattr(_LIBRARY, name):
            raise ControllerError("JavaScript needs a 64-bit quickjs-ng that exports its C API")
        function = getattr(_LIBRARY, name)
        function.restype, function.argtypes = result, parameters
    return _LIBRARY

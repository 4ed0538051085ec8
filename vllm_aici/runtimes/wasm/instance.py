"""A running module, wired to the host's functions."""

import functools
from collections.abc import Callable
from typing import Any

import wasmtime

from vllm_aici.config import flag
from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.wasm import compiler
from vllm_aici.runtimes.wasm.host import Host
from vllm_aici.runtimes.wasm.memory import Memory
from vllm_aici.runtimes.wasm.wasi import Wasi

_WASM_ERRORS = (wasmtime.Trap, wasmtime.WasmtimeError)
_MEMORY_HINT = f"\nthe module is short of memory; see {flag('memory_mb')}"


class Instance:
    def __init__(self, module: wasmtime.Module, host: Host) -> None:
        self._store = wasmtime.Store(compiler.engine())
        wasi = Wasi()
        imports = []
        for item in module.imports:
            assert item.name is not None and isinstance(item.type, wasmtime.FuncType)
            if item.module == compiler.WASI:
                function = wasi.function(item.name)
            else:
                function = getattr(host, item.name.removeprefix(compiler.HOST_PREFIX))
            callback = functools.partial(_call_host, function)
            imports.append(wasmtime.Func(self._store, item.type, callback, access_caller=True))
        try:
            self.exports = wasmtime.Instance(self._store, module, imports).exports(self._store)
        except _WASM_ERRORS as error:
            hint = _MEMORY_HINT if "allocate" in str(error) else ""
            raise ControllerError(f"the Wasm module cannot start: {error}{hint}") from None

    def call(self, name: str, *arguments: int) -> Any:
        function = self.exports[name]
        assert isinstance(function, wasmtime.Func)
        try:
            return function(self._store, *arguments)
        except _WASM_ERRORS as error:
            raise ControllerError(f"{name} trapped: {error}{self._memory_hint()}") from None
        except (ControllerError, ValueError, RuntimeError) as error:
            # A host function raised. wasmtime chains that to an error with the module's stack.
            stack = str(error.__context__ or "").partition("\n\nCaused by")[0]
            raise ControllerError(f"{name} trapped: {error}\n{stack}".rstrip()) from None

    def _memory_hint(self) -> str:
        """At the limit `memory.grow` fails silently, and the module's allocator then traps."""
        memory = self.exports["memory"]
        assert isinstance(memory, wasmtime.Memory)
        if memory.type(self._store).limits.max is None:
            try:
                memory.grow(self._store, memory.size(self._store))
            except wasmtime.WasmtimeError:
                return _MEMORY_HINT
        return ""


def _call_host(function: Callable[..., Any], caller: wasmtime.Caller, *arguments: int) -> Any:
    # wasmtime reads an i32 as signed, and these are addresses and sizes.
    return function(Memory(caller), *(argument & 0xFFFFFFFF for argument in arguments))

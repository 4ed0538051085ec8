"""Turning Wasm into native code, and checking that it fits the ABI."""

import functools
import hashlib

import wasmtime

from vllm_aici.errors import ControllerError

MAGIC = b"\0asm"
_EMPTY_MODULE = MAGIC + b"\1\0\0\0"
WASI = "wasi_snapshot_preview1"
HOST_PREFIX = "aici_host_"

# Every value in the ABI is an i32, so a signature is the number of parameters and of results.
_HOST_CALLS = {
    "read_blob": (3, 1),
    "module_arg": (0, 1),
    "tokenize": (2, 1),
    "tokens": (0, 1),
    "process_arg": (0, 1),
    "storage_cmd": (2, 1),
    "token_trie": (0, 1),
    "return_logit_bias": (1, 1),
    "return_process_result": (2, 0),
    "self_seq_id": (0, 1),
    "eos_token": (0, 1),
    "get_config": (2, 1),
    "stop": (0, 0),
}
_IMPORTS = {HOST_PREFIX + name: signature for name, signature in _HOST_CALLS.items()}
_EXPORTS = {
    "aici_init": (0, 0),
    "aici_create": (0, 1),
    "aici_init_prompt": (1, 0),
    "aici_mid_process": (1, 0),
}

_SETTINGS = {
    # The jail has no threads, no files to map and no use for signal handlers.
    "parallel_compilation": False,
    "memory_init_cow": False,
    "signals_based_traps": False,
    # The jail allows this much address space, and counts only what the module grows into.
    "memory_reservation": 4 << 30,
    "memory_guard_size": 0,
    "memory_may_move": False,
    "max_wasm_stack": 512 << 10,
    "wasm_threads": False,
    "wasm_memory64": False,
}


@functools.cache
def engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    for name, value in _SETTINGS.items():
        if not hasattr(wasmtime.Config, name):  # it would take the value, and ignore it
            raise RuntimeError(f"this wasmtime has no setting {name}: pip install -U wasmtime")
        setattr(config, name, value)
    return wasmtime.Engine(config)


@functools.cache
def cache_key() -> str:
    """Changes whenever the output of `compile_module` can no longer be loaded."""
    # Every artifact records wasmtime's version, the engine's settings and the CPU's features.
    return hashlib.sha256(wasmtime.Module(engine(), _EMPTY_MODULE).serialize()).hexdigest()[:16]


def compile_module(wasm: bytes) -> bytes:
    """Native code for `load`. Raises `ControllerError` for anything but an AICI controller."""
    return bytes(_compile(wasm).serialize())


def load(source: bytes) -> wasmtime.Module:
    """Take Wasm, or the output of `compile_module`."""
    if source.startswith(MAGIC):
        return _compile(source)
    try:
        return wasmtime.Module.deserialize(engine(), source)
    except wasmtime.WasmtimeError as error:
        raise ControllerError(f"neither Wasm nor a module compiled here: {error}") from None


def _compile(wasm: bytes) -> wasmtime.Module:
    if not wasm.startswith(MAGIC):
        raise ControllerError(r"not a Wasm module: it does not start with \0asm")
    try:
        module = wasmtime.Module(engine(), wasm)
    except wasmtime.WasmtimeError as error:
        raise ControllerError(f"invalid Wasm module: {error}") from None
    _check_imports(module)
    _check_exports(module)
    return module


def _check_imports(module: wasmtime.Module) -> None:
    for item in module.imports:
        if item.module == "env" and item.name in _IMPORTS:
            _check_signature(f"import {item.name}", item.type, *_IMPORTS[item.name])
        elif item.module != WASI or not isinstance(item.type, wasmtime.FuncType):
            raise ControllerError(
                f"the Wasm module imports {item.module}.{item.name}, which the host does not have"
            )


def _check_exports(module: wasmtime.Module) -> None:
    exports = {item.name: item.type for item in module.exports}
    if not isinstance(exports.get("memory"), wasmtime.MemoryType):
        raise ControllerError("the Wasm module does not export its memory as `memory`")
    for name, signature in _EXPORTS.items():
        if name not in exports:
            raise ControllerError(f"the Wasm module does not export {name}")
        _check_signature(f"export {name}", exports[name], *signature)


def _check_signature(what: str, found: object, params: int, results: int) -> None:
    if not (
        isinstance(found, wasmtime.FuncType)
        and list(map(str, found.params)) == ["i32"] * params
        and list(map(str, found.results)) == ["i32"] * results
    ):
        signature = f"({', '.join(['i32'] * params)}){' -> i32' * results}"
        raise ControllerError(f"the Wasm {what} must be a function {signature}")

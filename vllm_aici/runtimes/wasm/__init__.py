"""Controllers compiled to WebAssembly against AICI's ABI."""

from vllm_aici.runtimes.wasm.compiler import cache_key, compile_module
from vllm_aici.runtimes.wasm.controller import preload, run

__all__ = ["cache_key", "compile_module", "preload", "run"]

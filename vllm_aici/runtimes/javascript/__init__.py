"""JavaScript controllers, on QuickJS. The API in `lib/` forwards to `pyaici.server`."""

from vllm_aici.runtimes.javascript.controller import preload, run

__all__ = ["preload", "run"]

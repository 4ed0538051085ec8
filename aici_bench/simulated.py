"""The simulated GPU: engines in several modes, each started when it is first needed."""

import importlib.resources
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aici_bench.backend import Batch, Job

if TYPE_CHECKING:
    from aici_bench.engine import Engine

_VOCAB_SIZE = 131072
_MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": _VOCAB_SIZE,
    "max_position_embeddings": 65536,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# vLLM reads these as it is imported. Its log would otherwise land in the report.
_ENVIRONMENT = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


class Simulated:
    name = "simulated"
    grammar_backends: Sequence[str] = ("xgrammar", "llguidance")

    def __init__(self, timeout_s: float, progress: Callable[[str], None]) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._timeout_s = timeout_s
        self._progress = progress
        self._engines: dict[tuple[bool, bool, bool], Engine] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="aici-bench-")
        self._path = Path(self._folder.name)
        tekken = importlib.resources.files("mistral_common") / "data" / "tekken_240718.json"
        (self._path / "tekken.json").write_bytes(tekken.read_bytes())
        (self._path / "config.json").write_text(json.dumps(_MODEL_CONFIG))

    def engine(
        self, *, plugin: bool = True, synchronous: bool = False, drafts: bool = False
    ) -> "Engine":
        mode = plugin, synchronous, drafts
        if mode not in self._engines:
            self._progress("starting an engine")
            from aici_bench.engine import Engine

            self._engines[mode] = Engine(
                self._path, self._timeout_s, plugin=plugin, synchronous=synchronous, drafts=drafts
            )
        return self._engines[mode]

    def describe(self) -> dict[str, str]:
        from aici_bench.device import BLOCK_SIZE, STEP_S

        return {
            "model": f"a stand-in, {STEP_S * 1000:g} ms a step",
            "vocabulary": f"Tekken, {_VOCAB_SIZE} tokens",
            "block_size": str(BLOCK_SIZE),
        }

    def is_fresh(self) -> bool:
        return not self._engines

    def run(self, jobs: Sequence[Job]) -> Batch:
        return self.engine().run(jobs)

    def positions_copied_in_a_step(self) -> float:
        """By vLLM's block copy in this machine's memory, for a cache shaped like Llama 3 8B's."""
        import torch
        from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

        from aici_bench.device import BLOCK_SIZE, STEP_S

        layers, heads, head_size, count = 32, 8, 128, 32
        shape = 2 * count, heads, BLOCK_SIZE, 2 * head_size
        caches = [torch.ones(shape, dtype=torch.bfloat16) for _ in range(layers)]
        copies = [(source, count + source) for source in range(count)]
        copy_kv_cache_blocks_inplace(caches, 2 * count, copies)  # the first one warms up
        start = time.perf_counter()
        copy_kv_cache_blocks_inplace(caches, 2 * count, copies)
        return count * BLOCK_SIZE * STEP_S / (time.perf_counter() - start)

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
        self._folder.cleanup()

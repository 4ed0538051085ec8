"""The simulated GPU: a server for whole requests, and bare engines whose steps can be timed.

Each is started when it is first needed.
"""

import importlib.resources
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aici_bench.backend import Batch, Job
from aici_bench.live import Live
from aici_bench.machine import quiet_vllm
from aici_bench.simulation.server import Kind, Server

if TYPE_CHECKING:
    from aici_bench.simulation.engine import Engine

_VOCAB_SIZE = 131072
_MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": _VOCAB_SIZE,
    "max_position_embeddings": 131072,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class Simulated:
    name = "simulated"
    grammar_backends: Sequence[str] = ("xgrammar", "llguidance")

    def __init__(self, timeout_s: float, progress: Callable[[str], None]) -> None:
        quiet_vllm()
        self._timeout_s = timeout_s
        self._progress = progress
        self._engines: dict[tuple[bool, bool, bool], Engine] = {}
        self._servers: dict[Kind, Server] = {}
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
            from aici_bench.simulation.engine import Engine

            self._engines[mode] = Engine(
                self._path, self._timeout_s, plugin=plugin, synchronous=synchronous, drafts=drafts
            )
        return self._engines[mode]

    def describe(self) -> dict[str, str]:
        from aici_bench.simulation.device import ADMISSION_S, BLOCK_SIZE, POSITION_S, STEP_S

        return {
            "model": (
                f"a stand-in, {STEP_S * 1e3:g} ms a step, {POSITION_S * 1e6:g} µs a position, "
                f"{ADMISSION_S * 1e6:g} µs for each request or edit that comes in"
            ),
            "vocabulary": f"Tekken, {_VOCAB_SIZE} tokens",
            "block_size": str(BLOCK_SIZE),
        }

    def is_fresh(self) -> bool:
        return not self._servers

    def run(self, jobs: Sequence[Job]) -> Batch:
        return self._client(jobs).run(jobs)

    def sustain(self, jobs: Sequence[Job], seconds: float) -> list[Batch]:
        return self._client(jobs).sustain(jobs, seconds)

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
        for server in self._servers.values():
            server.client.close()
            server.close()
        self._folder.cleanup()

    def _client(self, jobs: Sequence[Job]) -> Live:
        (kind,) = {Kind(job.ngrams, bool(job.tools)) for job in jobs}
        if kind not in self._servers:
            self._progress("starting a server")
            self._servers[kind] = Server(self._path, self._timeout_s, kind)
        return self._servers[kind].client

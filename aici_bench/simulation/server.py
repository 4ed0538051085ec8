"""`vllm serve` on the stand-in device. Run as a module, this is that server."""

import contextlib
import copy
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from aici_bench.backend import GRAMMAR_BACKEND_KEY, BenchError
from aici_bench.live import Live
from vllm_aici.wrapping import wrap

_START_TIMEOUT_S = 600
_NGRAMS_VARIABLE = "AICI_BENCH_NGRAMS"
_NGRAM_DRAFTS = 5
_FLAGS = """
    --host 127.0.0.1 --served-model-name stand-in --tokenizer-mode mistral --config-format hf
    --enforce-eager --distributed-executor-backend aici_bench.simulation.device.Device
    --async-scheduling
    --enable-prefix-caching --block-size 16 --max-model-len 40960 --max-num-seqs 256
    --max-num-batched-tokens 16384 --no-enable-extensible-kv-cache --disable-uvicorn-access-log
    --structured-outputs-config {"backend":"xgrammar"} --plugin aici
"""
# vLLM's parser for Mistral's own format takes a tenth of a second to set up for each request.
_AGENT_FLAGS = "--enable-auto-tool-choice --tool-call-parser hermes --max-model-len 131072"


class Kind(NamedTuple):
    """A parser slows every chat a little, so only requests with tools meet one."""

    ngrams: bool
    tools: bool


class Server:
    def __init__(self, folder: Path, timeout_s: float, kind: Kind) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        log = folder / f"server-{port}.log"
        command = [sys.executable, "-m", __name__, "serve", str(folder), *_FLAGS.split()]
        command += _AGENT_FLAGS.split() if kind.tools else []
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--port", str(port), "--aici-store", str(folder / "store")],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={
                    **os.environ,
                    _NGRAMS_VARIABLE: "1" if kind.ngrams else "",
                    "CPU_ASYNC_SCHEDULING": "1",
                    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
                },
                process_group=0,
            )
        try:
            self.client = self._connect(f"http://127.0.0.1:{port}/v1/", timeout_s, log)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _connect(self, url: str, timeout_s: float, log: Path) -> Live:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BenchError):
                return Live(url, timeout_s, ("xgrammar", "llguidance"))
            time.sleep(0.5)
        raise BenchError(f"the server did not start: {log.read_text(errors='replace')[-2000:]}")


def _verify(verify: Any, params: Any, model: Any, drafts: Any, grammars: Any, *rest: Any) -> None:
    if name := (params.extra_args or {}).get(GRAMMAR_BACKEND_KEY):
        grammars = copy.copy(grammars)
        grammars.backend = "guidance" if name == "llguidance" else name
    verify(params, model, drafts, grammars, *rest)


@functools.cache
def offer_both_grammar_backends() -> None:
    """Let each request choose one, so that one engine stands for two."""
    from vllm import SamplingParams

    wrap(SamplingParams, "verify", _verify)


def add_speculation(config: Any, num_drafts: int) -> Any:
    """Once the config is made, since vLLM checks it against a model runner, and none will run."""
    from vllm.config import SpeculativeConfig

    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=num_drafts,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    return config


def _with_ngrams(create: Any, *args: Any, **kwargs: Any) -> Any:
    return add_speculation(create(*args, **kwargs), _NGRAM_DRAFTS)


if __name__ == "__main__":
    from vllm import EngineArgs
    from vllm.entrypoints.cli.main import main

    offer_both_grammar_backends()
    if os.environ.get(_NGRAMS_VARIABLE):
        wrap(EngineArgs, "create_engine_config", _with_ngrams)
    main()

"""vLLM's engine core on the stand-in device, stepped from the caller's thread.

The work of an API process (HTTP, tokenizing, validating, detokenizing) is outside every timing.
"""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.llm_engine import LLMEngine

from aici_bench.backend import GRAMMAR_BACKEND_KEY, BenchError, Job
from aici_bench.simulation.device import BLOCK_SIZE, Device
from aici_bench.simulation.server import add_speculation, offer_both_grammar_backends
from vllm_aici.core.run import Run
from vllm_aici.protocol import Sampling
from vllm_aici.sandbox.host.pool import JailedPool

MAX_SEQUENCES = 256
MAX_MODEL_LEN = 40960
NUM_DRAFTS = 3


@dataclass(frozen=True)
class Steady:
    """A batch in full swing. In one round, each sequence gets a token on average."""

    round_s: float
    cpu_s: float  # of the engine's thread, in a round
    passes: float  # in a round
    pss_bytes: float  # of a sandbox
    replies: list[list[int]]  # the tokens of each so far


@dataclass
class _Flight:
    request: Any
    run: Run | None
    tokens: list[int] = field(default_factory=list)
    finished: bool = False

    @property
    def progress(self) -> int:
        # A controller may hold text back, so its output says little.
        return len(self.run.sequences[0]) - len(self.run.prompt) if self.run else len(self.tokens)

    @property
    def reply(self) -> list[int]:
        if self.run is None:
            return self.tokens[:]
        return self.run.sequences[0].tokens(len(self.run.prompt), len(self.run.sequences[0]))


class Engine:
    def __init__(
        self, folder: Path, timeout_s: float, *, plugin: bool, synchronous: bool, drafts: bool
    ) -> None:
        # vLLM's CPU platform reads this, and overrides the argument.
        os.environ["CPU_ASYNC_SCHEDULING"] = "0" if synchronous else "1"
        config = EngineArgs(
            model=str(folder),
            tokenizer_mode="mistral",
            config_format="hf",
            enforce_eager=True,
            distributed_executor_backend=Device,
            async_scheduling=not synchronous,
            enable_prefix_caching=True,
            block_size=BLOCK_SIZE,
            max_model_len=MAX_MODEL_LEN,
            max_num_seqs=MAX_SEQUENCES,
            max_num_batched_tokens=16384,
            additional_config={"aici": {"store": str(folder / "store")}} if plugin else {},
        ).create_engine_config()
        if drafts:
            add_speculation(config, NUM_DRAFTS)
        config.cache_config.enable_extensible_kv_cache = False
        offer_both_grammar_backends()
        self._llm = LLMEngine(config, Device, log_stats=False)
        self._core = self._llm.engine_core.engine_core
        self._device = self._core.model_executor
        self._driver = self._core.scheduler.aici if plugin else None
        if plugin:  # as in a server, whose engine has a process of its own
            self._core.scheduler._send = self._receive
        self._tokenizer = self._llm.renderer.tokenizer
        self._timeout_s = timeout_s
        self._deadline = 0.0
        self._ids = itertools.count()
        self._flights: dict[str, _Flight] = {}

    def steady(self, jobs: Sequence[Job], rounds: int, beside: Sequence[Job] = ()) -> Steady:
        """Time `rounds` of endless jobs once all are under way. Those `beside` do not count."""
        with self._submitted([*jobs, *beside]) as everyone:
            flights = everyone[: len(jobs)]

            def advance(total: int, least: int) -> int:
                while True:
                    counts = [flight.progress for flight in flights]
                    if sum(counts) >= total and min(counts) >= least:
                        return sum(counts)
                    if any(flight.finished for flight in everyone):
                        raise BenchError("a request ended before its speed was measured")
                    self._step()

            first = advance(0, least=4)
            before = self._clocks()
            last = advance(first + rounds * len(flights), least=0)
            share = len(flights) / (last - first)
            spent = [(now - then) * share for now, then in zip(self._clocks(), before, strict=True)]
            round_s, cpu_s, passes = spent
            return Steady(round_s, cpu_s, passes, self._pss_bytes(), [f.reply for f in flights])

    def sampling_of(self, job: Job) -> Sampling:
        """What a controller has the model's workers do."""
        self.steady([job], 1)
        return self._device.last_sampling

    def close(self) -> None:
        self._llm.engine_core.shutdown()

    @contextmanager
    def _submitted(self, jobs: Sequence[Job]) -> Iterator[list[_Flight]]:
        prepared = [self._prepare(job) for job in jobs]
        self._wait_for_spares()
        self._deadline = time.perf_counter() + self._timeout_s
        try:
            for inputs in prepared:
                request, wave = self._core.preprocess_add_request(inputs)
                self._core.add_request(request, wave)
                carrier = self._driver and self._driver.carriers.get(request.request_id)
                self._flights[request.request_id] = _Flight(request, carrier and carrier.run)
            yield list(self._flights.values())
        finally:
            self._core.abort_requests(list(self._flights))
            self._flights = {}
            while self._core.scheduler.has_requests() or self._core.batch_queue:
                self._core.step_fn()
            # Killed sandboxes go, which the next trial must not pay for.
            time.sleep(0.03 + 0.001 * len(jobs))

    def _wait_for_spares(self) -> None:
        deadline = time.perf_counter() + self._timeout_s
        pool = self._driver and self._driver.supervisor.pool
        pool = getattr(pool, "jailed", pool)
        while isinstance(pool, JailedPool) and not pool.spares.full:
            if time.perf_counter() > deadline:
                raise BenchError(f"no spare sandboxes within {self._timeout_s:g} s (--timeout)")
            time.sleep(0.02)

    def _prepare(self, job: Job) -> EngineCoreRequest:
        params = SamplingParams(max_tokens=job.max_tokens, temperature=0, detokenize=False)
        if job.controller:
            names = "controller", "controller_arg", "controller_input"
            params.extra_args = {name: getattr(job, name) for name in names}
        elif job.constraint:
            params.structured_outputs = StructuredOutputsParams(**job.constraint)
            params.extra_args = {GRAMMAR_BACKEND_KEY: job.grammar_backend}
        else:
            params.ignore_eos = True
        prompt = {"prompt_token_ids": self._tokenizer.encode(job.prompt), "cache_salt": job.salt}
        try:
            return self._llm.input_processor.process_inputs(
                str(next(self._ids)), {"type": "token", **prompt}, params, ("generate",)
            )
        except (VLLMClientError, GracefulHTTPError) as error:
            raise BenchError(f"the request was refused: {error}") from None

    def _step(self) -> None:
        if time.perf_counter() > self._deadline:
            raise BenchError(f"no reply within {self._timeout_s:g} s (--timeout)")
        by_client, executed = self._core.step_fn()
        for client_index, outputs in (by_client or {}).items():
            self._receive(client_index, outputs)
        if not executed and self._core.scheduler.has_requests():
            time.sleep(0.001)  # as in vLLM's own loop

    def _receive(self, client_index: int, outputs: EngineCoreOutputs) -> None:
        for output in outputs.outputs:
            if flight := self._flights.get(output.request_id):
                if output.finish_reason == FinishReason.ERROR:
                    raise BenchError(f"the request failed: {output.stop_reason}")
                flight.tokens += output.new_token_ids
                flight.finished = output.finished

    def _clocks(self) -> tuple[float, float, float]:
        cpu_s = time.thread_time() - self._device.own_cpu_s
        return time.perf_counter(), cpu_s, self._core.num_executed_steps

    def _pss_bytes(self) -> float:
        guests = self._driver.supervisor._guests.values() if self._driver else ()
        # A few stand for all, because reading one takes milliseconds.
        pids = [guest.private.process.pid for guest in guests if guest.private][:8]
        return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / max(1, len(pids))

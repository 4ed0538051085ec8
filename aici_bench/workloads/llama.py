"""Our llama.cpp engine against bare loops on the same build, model and settings. No HTTP."""

import ctypes
import json
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from aici_bench.backend import Batch, BenchError, Job, Reply, new_salt
from aici_bench.extraction import MAX_TOKENS, documents
from aici_bench.measure import Trials, at_most
from aici_bench.workloads.latency import OPENINGS, PROMPT, Timed, report
from vllm_aici.config import Config
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.transcript import Transcript
from vllm_aici.protocol import RequestInfo
from vllm_aici.registry import Registry

TOKENS = 32
_FORKS = f"""\
import pyaici.server as aici
async def main():
    await aici.FixedTokens({OPENINGS}[await aici.fork({len(OPENINGS)})])
    for _ in range(4):
        await aici.NextToken()
aici.start(main())
"""


class Gguf:
    name = "llama.cpp"

    def __init__(self, path: Path, timeout_s: float) -> None:
        from vllm_aici.backends.llamacpp.engine import Engine
        from vllm_aici.backends.llamacpp.native import Llama
        from vllm_aici.backends.llamacpp.options import LlamaOptions

        # Only our own programs run, so a system with no jail will do.
        config = Config(spare_sandboxes=2, unsafe_no_sandbox=True)
        self.engine = Engine(path, LlamaOptions(), config)
        self.bare = Llama(path, LlamaOptions())
        self.vocabulary = self.engine.context.vocabulary
        self._registry = Registry(config)
        self._path = path
        self._timeout_s = timeout_s

    def describe(self) -> dict[str, str]:
        return {"model": self._path.name, "llama-cpp-python": version("llama-cpp-python")}

    def run(self, jobs: Sequence[Job]) -> Batch:
        start, ended = time.perf_counter(), threading.Semaphore(0)
        runs = [self._make_run(job) for job in jobs]

        def listen(run: Run) -> bool:
            if run.done:
                ended.release()
            return False

        self.engine.submit(dict.fromkeys(runs, listen))
        if not all(ended.acquire(timeout=self._timeout_s) for _ in runs):
            for run in runs:
                self.engine.abort(run)
            raise BenchError(f"no reply within {self._timeout_s:g} s")
        replies = [self._reply(run) for run in runs]
        return Batch(time.perf_counter() - start, replies)

    def close(self) -> None:
        self.engine.close()
        self.bare.close()

    def _make_run(self, job: Job) -> Run:
        names = job.controller or "none", job.controller_arg, job.controller_input
        spec = RunSpec(*self._registry.resolve(*names), "bench")
        prompt = self.vocabulary.tokenize_prompt(job.prompt)
        return Run(
            self.engine.context, spec, prompt, RequestInfo(job.max_tokens, cache_salt=job.salt)
        )

    def _reply(self, run: Run) -> Reply:
        if run.error:
            raise BenchError(run.error)
        transcript = Transcript("bench", list(run.prompt), self.vocabulary)
        transcript.add(run.report())
        result = transcript.result(self.name)
        return Reply(result.forks[0].text, result.usage, result.result)


def decoding(backend: Gguf, trials: Trials) -> None:
    def ours(prompts: list[str]) -> Timed:
        batch = backend.run([Job(prompt, TOKENS, new_salt()) for prompt in prompts])
        return Timed(1000 * batch.seconds, tuple(reply.text for reply in batch.replies))

    def bare(prompts: list[str]) -> Timed:
        start, steps = time.perf_counter(), []
        loop = _BareLoop(backend, prompts)
        for _ in range(TOKENS):
            steps.append([int(row.argmax()) for row in loop.decode()])
            loop.pending = [[token] for token in steps[-1]]
        texts = map(backend.vocabulary.detokenize, zip(*steps, strict=True))
        return _since(start, tuple(text.decode(errors="replace") for text in texts))

    for arm in ours, bare:
        arm([PROMPT])  # the weights are read from disk as they are first used
    for count in 1, 8:
        prompts = [opening.strip() + " " + PROMPT for opening in OPENINGS[:count]]
        arms = {"controller": partial(ours, prompts), "a bare decode loop": partial(bare, prompts)}
        measure = f"{TOKENS} plain tokens, batch of {count}"
        report(trials, measure, trials.interleave(arms), ["a bare decode loop"], at_most(1.1))


def json_schema(backend: Gguf, trials: Trials) -> None:
    from llama_cpp.llama_grammar import json_schema_to_gbnf

    document = documents()[0]
    prompt, schema = document.question + "\n", {**document.schema, "additionalProperties": False}
    # Its own rule allows no line break, so the model could not write what it means to.
    grammar = json_schema_to_gbnf(json.dumps(schema)).replace('" "?', r"[ \n]*")

    def ours() -> Timed:
        job = Job(prompt, MAX_TOKENS, new_salt(), "json", json.dumps({"schema": schema}))
        batch = backend.run([job])
        return Timed(1000 * batch.seconds, batch.replies[0].text)

    def theirs(check_first: bool) -> Timed:
        start = time.perf_counter()
        # Its grammar lets whitespace follow the value.
        return _since(start, _sample_under_grammar(backend, prompt, grammar, check_first).rstrip())

    ours()
    arms: dict[str, Callable[[], Timed]] = {
        "llama.cpp's grammar sampler": partial(theirs, False),
        "the same, masking only after a wrong token": partial(theirs, True),
    }
    runs = trials.interleave({"controller": ours, **arms})
    for name in arms:
        report(trials, "JSON Schema", runs, [name], at_most(1.05))


def fork(backend: Gguf, trials: Trials) -> None:
    def computed() -> float:
        job = Job(PROMPT, 20, new_salt(), "pyctrl", _FORKS)
        return backend.run([job]).replies[0].usage.computed_tokens

    tokenize = backend.vocabulary.tokenize
    # No fork's last token is ever read.
    distinct = len(backend.vocabulary.tokenize_prompt(PROMPT)) + sum(
        len(tokenize(o)) + 3 for o in OPENINGS
    )
    counts = trials.interleave({"forks": computed})["forks"]
    baseline = "distinct positions", [distinct] * len(counts)
    trials.add("8-way fork", "positions", counts, baseline, "difference", at_most(0))


class _BareLoop:
    """One sequence for each prompt, in an empty cache, and nothing but `llama_decode`."""

    def __init__(self, backend: Gguf, prompts: list[str]) -> None:
        self._llama = backend.bare
        self.pending = [backend.vocabulary.tokenize_prompt(prompt) for prompt in prompts]
        self._positions = [0] * len(prompts)
        self._llama.truncate(-1, 0)

    def decode(self) -> list[np.ndarray]:
        chunks: list[Any] = []
        for slot, tokens in enumerate(self.pending):
            chunks.append((slot, self._positions[slot], tokens, 1))
            self._positions[slot] += len(tokens)
        return [row for (row,) in self._llama.decode(chunks)]


def _sample_under_grammar(backend: Gguf, prompt: str, grammar: str, check_first: bool) -> str:
    """With `check_first`, as llama.cpp's server does it."""
    import llama_cpp as llama

    vocab = llama.llama_model_get_vocab(backend.bare.model)
    sampler = llama.llama_sampler_init_grammar(vocab, grammar.encode(), b"root")
    candidates = np.zeros(backend.vocabulary.size, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    candidates["id"] = np.arange(len(candidates))

    def masked(part: np.ndarray) -> np.ndarray:
        data = part.ctypes.data_as(llama.llama_token_data_p)
        llama.llama_sampler_apply(
            sampler, ctypes.byref(llama.llama_token_data_array(data, len(part), -1))
        )
        return part["logit"]

    loop, tokens = _BareLoop(backend, [prompt]), list[int]()
    while len(tokens) < MAX_TOKENS:
        candidates["logit"] = row = loop.decode()[0]
        token = int(row.argmax())
        if not check_first or masked(candidates[token : token + 1])[0] == -np.inf:
            token = int(masked(candidates).argmax())
        if token in backend.vocabulary.eos_ids:
            break
        llama.llama_sampler_accept(sampler, token)
        tokens.append(token)
        loop.pending = [[token]]
    llama.llama_sampler_free(sampler)
    return backend.vocabulary.detokenize(tokens).decode(errors="replace")


def _since(start: float, text: str | tuple[str, ...]) -> Timed:
    return Timed(1000 * (time.perf_counter() - start), text)

"""A running server, over HTTP."""

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Annotated, Any

import msgspec

from aici_bench.backend import GRAMMAR_BACKEND_KEY, Batch, BenchError, Job, Reply
from aici_bench.connection import Connection
from pyaici.endpoint import split_url
from vllm_aici.wire import RunResult


class _Info(msgspec.Struct):
    model: str
    versions: dict[str, str]
    limits: dict[str, Any]
    sandbox: list[str]


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str = ""
    message: _Message | None = None  # of a chat


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage


class Live:
    name = "live"

    def __init__(
        self, url: str, timeout_s: float, grammar_backends: Sequence[str] = ("structured outputs",)
    ) -> None:
        """A real server has one grammar back end, chosen when it starts."""
        self.grammar_backends = grammar_backends
        base, key = split_url(url)
        key = key or os.environ.get("AICI_API_KEY", "")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key must be printable ASCII")
        self._connect = partial(Connection, base, key.strip(), timeout_s)
        self._http = self._connect()
        self._clients = [self._http]  # one for each job of a batch
        self._info = self._http.call("controllers/info", None, _Info)
        self.model = self._info.model

    def describe(self) -> dict[str, str]:
        info = self._info
        return {
            "model": info.model,
            "server": ", ".join(f"{name} {version}" for name, version in info.versions.items()),
            "sandbox": ", ".join(info.sandbox),
            "step_timeout_ms": str(info.limits.get("step_timeout_ms")),
        }

    def is_fresh(self) -> bool:
        metrics = self._metrics()
        return metrics is not None and b"\nvllm:aici_runs_total{" not in b"\n" + metrics

    def has_drafter(self) -> bool:
        return b"vllm:spec_decode_" in (self._metrics() or b"")

    def run(self, jobs: Sequence[Job]) -> Batch:
        batches = self.sustain(jobs, 0)
        return Batch(max(each.seconds for each in batches), [each.replies[0] for each in batches])

    def sustain(self, jobs: Sequence[Job], seconds: float) -> list[Batch]:
        self._clients += [self._connect() for _ in jobs[len(self._clients) :]]
        starts: list[float] = []
        ready = threading.Barrier(len(jobs), lambda: starts.append(time.perf_counter()))

        def repeat(http: Connection, job: Job) -> Batch:
            ready.wait()
            replies = [self._send(http, job)]
            while (spent_s := time.perf_counter() - starts[0]) < seconds:
                replies.append(self._send(http, job))
            return Batch(spent_s, replies)

        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(repeat, self._clients, jobs))

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """On any thread."""
        with closing(self._connect()) as http:
            return http.call(path, body, dict)

    def fetch(self, path: str, body: dict[str, Any]) -> bytes:
        """On any thread."""
        with closing(self._connect()) as http:
            return http.fetch(path, body)

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def _metrics(self) -> bytes | None:
        try:
            return self._http.fetch("../metrics", None)
        except BenchError:
            return None

    def _send(self, http: Connection, job: Job) -> Reply:
        body: dict[str, Any] = {
            "model": self.model,
            "prompt": job.prompt,
            "max_tokens": job.max_tokens,
            "temperature": 0,
            "cache_salt": job.salt,
            "stream": job.stream,
        }
        names = "controller", "controller_arg", "controller_input"
        fields = {name: getattr(job, name) for name in names}
        if job.controller and not job.completion:
            run: RunResult = http.call("run", body | fields, RunResult)
            if error := next((fork.error for fork in run.forks if fork.error), None):
                raise BenchError(f"the controller failed: {error}")
            texts = tuple(fork.text for fork in run.forks)
            return Reply(texts[0], run.usage, run.result, forks=texts)
        if job.beam_width:
            body |= {"use_beam_search": True, "n": job.beam_width}
        elif job.controller:
            body["vllm_xargs"] = fields
        else:
            body["structured_outputs"] = job.constraint
            body["ignore_eos"] = not (job.constraint or job.chat)
        if job.tools:
            body["tools"] = job.tools
        if job.prediction:
            body["prediction"] = {"type": "content", "content": job.prediction}
        if job.controllers:
            body["vllm_xargs"] = {"controllers": job.controllers}
        elif job.constraint and len(self.grammar_backends) > 1:
            body["vllm_xargs"] = {GRAMMAR_BACKEND_KEY: job.grammar_backend}
        if job.chat:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        path = "chat/completions" if job.chat else "completions"
        if job.stream:
            http.fetch(path, body)
            return Reply("")
        completion = http.call(path, body, _Completion)
        first = completion.choices[0]
        text = (first.message.content or "") if first.message else first.text
        usage = completion.usage
        return Reply(text, tokens=usage.completion_tokens, prompt_tokens=usage.prompt_tokens)

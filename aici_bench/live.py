"""A running server, over HTTP."""

import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import msgspec

from aici_bench.backend import Batch, BenchError, Job, Reply
from pyaici.endpoint import error_message, split_url
from vllm_aici.wire import RunResult


class _Info(msgspec.Struct):
    model: str
    versions: dict[str, str]
    limits: dict[str, Any]
    sandbox: list[str]


class _Choice(msgspec.Struct):
    text: str


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class Live:
    name = "live"
    # A server has one, chosen when it starts.
    grammar_backends: Sequence[str] = ("structured outputs",)

    def __init__(self, url: str, timeout_s: float) -> None:
        base, key = split_url(url)
        key = key or os.environ.get("AICI_API_KEY", "")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key must be printable ASCII")
        try:
            self._http = httpx.Client(
                base_url=base,
                headers={"authorization": f"Bearer {key.strip()}"} if key else {},
                timeout=timeout_s,
                limits=httpx.Limits(max_connections=None),
            )
        except httpx.InvalidURL as error:
            raise ValueError(f"bad server URL: {error}") from None
        self._info = self._call("controllers/info", None, _Info)

    def describe(self) -> dict[str, str]:
        info = self._info
        return {
            "model": info.model,
            "server": ", ".join(f"{name} {version}" for name, version in info.versions.items()),
            "sandbox": ", ".join(info.sandbox),
            "step_timeout_ms": str(info.limits.get("step_timeout_ms")),
        }

    def is_fresh(self) -> bool:
        try:
            metrics = self._http.get(self._http.base_url.join("../metrics")).raise_for_status()
        except httpx.HTTPError:
            return False
        return not re.search(r"^vllm:aici_runs_total\{", metrics.text, re.MULTILINE)

    def run(self, jobs: Sequence[Job]) -> Batch:
        with ThreadPoolExecutor(len(jobs)) as threads:
            start = time.perf_counter()
            replies = list(threads.map(self._send, jobs))
            return Batch(time.perf_counter() - start, replies)

    def close(self) -> None:
        self._http.close()

    def _send(self, job: Job) -> Reply:
        body: dict[str, Any] = {
            "model": self._info.model,
            "prompt": job.prompt,
            "max_tokens": job.max_tokens,
            "temperature": 0,
            "cache_salt": job.salt,
            "stream": False,
        }
        if not job.controller:
            body |= {"structured_outputs": job.constraint, "ignore_eos": not job.constraint}
            return Reply(self._call("completions", body, _Completion).choices[0].text)
        body |= {
            "controller": job.controller,
            "controller_arg": job.controller_arg,
            "controller_input": job.controller_input,
        }
        run: RunResult = self._call("run", body, RunResult)
        if error := next((fork.error for fork in run.forks if fork.error), None):
            raise BenchError(f"the controller failed: {error}")
        return Reply(run.forks[0].text, run.usage, run.result)

    def _call(self, path: str, body: dict[str, Any] | None, kind: type) -> Any:
        try:
            response = self._http.request("POST" if body else "GET", path, json=body)
            if not response.is_success:
                cause = error_message(response.text)
                raise BenchError(f"{path}: {cause} (HTTP {response.status_code})")
            return msgspec.json.decode(response.content, type=kind)
        except httpx.TimeoutException:
            limit = f"{self._http.timeout.read:g} s (--timeout)"
            raise BenchError(f"{path}: no reply within {limit}") from None
        except httpx.HTTPError as error:
            raise BenchError(f"cannot reach the server: {error}") from None
        except msgspec.DecodeError as error:
            raise BenchError(f"{path}: unexpected reply: {error}") from None

"""Starts real vLLM servers for tests."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = "test-key"
ROOT_PATH = "/behind/proxy"  # the shared server answers both with it and without
TIMEOUT_S = 300
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_WAIT_POLICY": "passive",  # a thread that spins would hold up the tests beside it
}
# vLLM would otherwise want a NUMA node for each worker.
SHARED_CORES = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}


@dataclass
class Server:
    root: str
    model: str = MODEL
    process: subprocess.Popen | None = None
    api_key: str = API_KEY

    @property
    def url(self):
        return f"{self.root}/v1/"

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {self.api_key}"}
        return httpx.Client(base_url=self.root, headers=headers, timeout=TIMEOUT_S)

    @cached_property
    def client(self):
        import pyaici

        return pyaici.Client(self.url, api_key=self.api_key, timeout=TIMEOUT_S)

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(
            base_url=self.url, api_key=self.api_key, timeout=TIMEOUT_S, max_retries=0
        )

    def run(self, program, controller="pyctrl", **body):
        body = {"controller": controller, "controller_arg": program, "stream": False, **body}
        response = self.http.post("/v1/run", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def is_idle(self):
        gauges = "aici_live_sequences", "num_requests_running", "kv_cache_usage_perc"
        return not any(self.metric(f"vllm:{gauge}") for gauge in gauges)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


def main_of(body):
    """A program whose `main` is `body`, from line 4 on."""
    lines = "".join(f"    {line}\n" for line in ["await aici.GetPrompt()", *body.splitlines()])
    return f"import pyaici.server as aici\nasync def main():\n{lines}aici.start(main())\n"


@contextlib.contextmanager
def stream(server, program, **body):
    """An iterator over a run's events. Leaving the block disconnects."""
    body = {"controller": "pyctrl", "controller_arg": program, **body}
    with server.http.stream("POST", "/v1/run", json=body) as response:
        assert response.status_code == 200, response.read()
        lines = (line for line in response.iter_lines() if line not in ("", "data: [DONE]"))
        yield (json.loads(line.removeprefix("data: ")) for line in lines)


def eventually(condition, timeout_s=60):
    """Wait for something that another process does."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)


def free_port():
    """Below those that the kernel hands out, since a server binds it only many seconds later."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000)))
            return port


def engine_flags(folder):
    return [
        *("--dtype", "float32", "--enforce-eager", "--block-size", "32", "--max-model-len", "2048"),
        *("--kv-cache-memory-bytes", "1000000000", "--distributed-executor-backend", "uni"),
        *("--plugin", "aici", "--aici-store", str(folder / "store")),
    ]


@contextlib.contextmanager
def serve(folder: Path, *flags, model=MODEL, env=None):
    """Run `vllm serve --plugin aici`, with its log and its store in `folder`."""
    port = free_port()
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)),
        *("--host", "127.0.0.1", "--port", str(port), "--api-key", API_KEY),
        *engine_flags(folder),
        *flags,
    ]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **ENVIRONMENT, **(env or {})},
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", str(model), process)

    def is_up():
        assert process.poll() is None, log.read_text()[-8000:]
        with contextlib.suppress(httpx.TransportError):
            return server.http.get("/health").is_success

    try:
        eventually(is_up, timeout_s=800)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

"""Run many controllers beside plain traffic, and check that the server is left as it was.

    python ci/soak.py [--runs 2000] [--steady]

It starts its own server, with a tiny random model. Each run has a regex of its own; a third of
them finish, a third fail and a third disconnect. Meanwhile other runs wait for a client that never
answers, forking runs arrive in bursts, and a plain stream is timed from the moment that the server
is healthy; --steady leaves these three out. It stops by itself, after --max-seconds at most.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.engine import tiny
from tests.engine.serving import TIMEOUT_S, Server, eventually, main_of, serve, stream

WARM_UP_RUNS = 150
# Allocators keep a little of what they were given; a leak of 16 kB a run would pass this.
MEMORY_SLACK_MB = 32
MAX_STALL_S = 1.0
# Few sandboxes, so that a burst overflows both them and the queue.
MAX_SEQUENCES = 32
OVERLOAD_FLAGS = "--max-num-seqs", "32", "--aici-max-sequences", str(MAX_SEQUENCES)
# A second worker starts on demand, perhaps after the warm-up, and would pass for a leak.
STEADY_FLAGS = "--aici-shared-workers", "1"
RUNS_BETWEEN_BURSTS = 300
BURST = 80


def one_run(server: Server, index: int) -> None:
    generate = f"await aici.fork(2)\nawait aici.gen_text(regex='k{index}-[0-9]{{2}}')"
    if index % 3 == 0:
        forks = server.run(main_of(generate), prompt=str(index))["forks"]
        assert [fork["text"][:-2] for fork in forks] == [f"k{index}-"] * 2, forks
    elif index % 3 == 1:
        forks = server.run(main_of(f"{generate}\nraise KeyError({index})"))["forks"]
        assert all(f"KeyError: {index}" in fork["error"] for fork in forks), forks
    else:
        endless = f"{generate}\nawait aici.gen_text(regex='[a-z]{{900}}', max_tokens=900)"
        with stream(server, main_of(endless)) as events:
            next(e for e in events if any(fork["text"] for fork in e.get("forks", [])))


def plain(server: Server) -> list[int]:
    body = {"prompt": "plain", "max_tokens": 16, "temperature": 0, "ignore_eos": True}
    response = server.http.post("/v1/completions", json={**body, "return_token_ids": True})
    return response.raise_for_status().json()["choices"][0]["token_ids"]


@contextlib.contextmanager
def never_answered(server: Server) -> Iterator[None]:
    """Fill the room for waiting runs, until an `ask` is refused."""
    program = main_of("await aici.fork(4)\nawait aici.ask(0)")
    with contextlib.ExitStack() as streams:
        while True:
            events = streams.enter_context(stream(server, program))
            for event in events:
                errors = "".join(fork["error"] for fork in event.get("forks", []))
                if errors or event["object"] == "ask":
                    break
            if errors:
                assert "--aici-max-waiting" in errors, errors
                break
        yield


def burst(server: Server) -> None:
    """Each run is turned away before any work, or else gets all of its forks."""
    arguments = {"best-of": {"n": 4, "sentence_tokens": 3}, "classify": {"labels": ["ab", "cd"]}}
    names = ["classify", *["best-of"] * (BURST - 1)]

    def send(name: str) -> bool:
        body = {"controller": name, "controller_arg": json.dumps(arguments[name]), "prompt": "Hi"}
        response = http.post("/v1/run", json={**body, "max_tokens": 6, "stream": False})
        if response.status_code == 429:
            assert response.headers["retry-after"]
            return False
        forks = response.raise_for_status().json()["forks"]
        assert not any(fork["error"] for fork in forks), forks
        return True

    settings = {"headers": server.http.headers, "limits": httpx.Limits(max_connections=BURST)}
    with (
        httpx.Client(base_url=server.root, timeout=TIMEOUT_S, **settings) as http,
        ThreadPoolExecutor(BURST) as threads,
    ):
        assert sum(threads.map(send, names)) >= MAX_SEQUENCES  # what the queue alone holds


def longest_stall(server: Server, done: threading.Event) -> float:
    """Between two chunks of a plain stream."""
    body = {"prompt": "plain", "max_tokens": 400, "ignore_eos": True, "stream": True}
    # With ids a chunk is sent even for a token that is only part of a character.
    body |= {"temperature": 0, "return_token_ids": True}
    longest = 0.0
    while not done.is_set():
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            times = [time.monotonic() for _ in response.raise_for_status().iter_lines()]
        longest = max(longest, *(b - a for a, b in itertools.pairwise(times)))
    return longest


def load(server: Server, indices: range, deadline: float, overload: bool) -> tuple[int, float]:
    """Return how many plain requests were served meanwhile, and the longest stall."""
    expected, done = plain(server), threading.Event()

    def plain_traffic() -> int:
        count = 0
        while not done.is_set():
            assert plain(server) == expected, "a plain request changed"
            count += 1
        return count

    def run_in_time(index: int) -> None:
        assert time.monotonic() < deadline, "out of time"
        one_run(server, index)

    with ThreadPoolExecutor(14) as threads:
        beside = threads.submit(plain_traffic)
        stall = threads.submit(longest_stall, server, done) if overload else None
        try:
            with never_answered(server) if overload else contextlib.nullcontext():
                for start in range(0, len(indices), RUNS_BETWEEN_BURSTS):
                    list(threads.map(run_in_time, indices[start : start + RUNS_BETWEEN_BURSTS]))
                    if overload:
                        burst(server)
        finally:
            done.set()
        return beside.result(), stall.result() if stall else 0.0


def level(server: Server) -> dict[str, float]:
    eventually(server.is_idle)
    time.sleep(7)  # for idle connections to close
    root = psutil.Process(server.process.pid)
    processes = [root, *root.children(recursive=True)]
    return {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "kv_cache_usage": server.metric("vllm:kv_cache_usage_perc"),
        "memory_mb": round(sum(process.memory_info().rss for process in processes) / 1e6),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--max-seconds", type=float, default=1200)
    parser.add_argument("--steady", action="store_true")
    args = parser.parse_args()
    overload = not args.steady
    flags = *tiny.SERVER_FLAGS, *(OVERLOAD_FLAGS if overload else STEADY_FLAGS)
    deadline = time.monotonic() + args.max_seconds
    with tempfile.TemporaryDirectory() as name:
        model = tiny.build_model("llama", Path(name) / "model")
        env = {"CPU_ASYNC_SCHEDULING": os.environ.get("CPU_ASYNC_SCHEDULING", "1")}
        with serve(Path(name), *flags, model=model, env=env) as server:
            _, first_stall = load(server, range(WARM_UP_RUNS), deadline, overload)
            before = level(server)
            indices = range(WARM_UP_RUNS, WARM_UP_RUNS + args.runs)
            served, stall = load(server, indices, deadline, overload)
            after = level(server)
    print(f"{args.runs} runs beside {served} plain requests, none of which failed or changed")
    print(f"after warm-up: {before}\nat the end:    {after}")
    before["memory_mb"] += MEMORY_SLACK_MB
    grown = [name for name in before if after[name] > before[name]]
    if grown:
        print(f"did not come back to its level: {', '.join(grown)}")
    if overload:
        print(f"the longest stall: {first_stall:.2f} s in the warm-up, and {stall:.2f} s after it")
    return bool(grown) or max(first_stall, stall) > MAX_STALL_S


if __name__ == "__main__":
    sys.exit(main())

"""Run many controllers beside plain traffic, and check that the server is left as it was.

    python ci/soak.py [--runs 2000]

It starts its own server, with a tiny random model. Each run has a regex of its own; a third of
them finish, a third fail and a third disconnect. It stops by itself, after --max-seconds at most.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.engine import tiny
from tests.engine.serving import Server, eventually, main_of, serve, stream

WARM_UP_RUNS = 150
# Allocators keep a little of what they were given; a leak of 16 kB a run would pass this.
MEMORY_SLACK_MB = 32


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


def load(server: Server, indices: range, deadline: float) -> int:
    """Return how many plain requests were served meanwhile."""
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

    with ThreadPoolExecutor(13) as threads:
        beside = threads.submit(plain_traffic)
        try:
            list(threads.map(run_in_time, indices))
        finally:
            done.set()
        return beside.result()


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
    args = parser.parse_args()
    deadline = time.monotonic() + args.max_seconds
    with tempfile.TemporaryDirectory() as name:
        model = tiny.build_model("llama", Path(name) / "model")
        env = {"CPU_ASYNC_SCHEDULING": os.environ.get("CPU_ASYNC_SCHEDULING", "1")}
        with serve(Path(name), *tiny.SERVER_FLAGS, model=model, env=env) as server:
            load(server, range(WARM_UP_RUNS), deadline)
            before = level(server)
            served = load(server, range(WARM_UP_RUNS, WARM_UP_RUNS + args.runs), deadline)
            after = level(server)
    print(f"{args.runs} runs beside {served} plain requests, none of which failed or changed")
    print(f"after warm-up: {before}\nat the end:    {after}")
    before["memory_mb"] += MEMORY_SLACK_MB
    grown = [name for name in before if after[name] > before[name]]
    if grown:
        print(f"did not come back to its level: {', '.join(grown)}")
    return bool(grown)


if __name__ == "__main__":
    sys.exit(main())

"""A stack of three that never intervenes, against plain requests."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from aici_bench.backend import Backend, Job
from aici_bench.measure import Trials, at_least
from aici_bench.workloads.latency import PROMPT

STACK: list[dict[str, Any]] = [
    {"name": "ban-phrases", "arg": {"phrases": ["delve", "As an AI", "tapestry"]}},
    {"name": "ban-phrases", "arg": {"regexes": [r"\d{3}-\d{4}"]}},
    {"name": "top-n-sigma"},  # it never removes the likeliest token
]


def throughput(backend: Backend, trials: Trials) -> None:
    count, length = (32, 128) if backend.name == "simulated" else (4, 24)
    plain, stack = Job(PROMPT, length), json.dumps(STACK)
    idle_throughput(backend, trials, "An idle stack of three", plain, stack, count, goal=0.9)


def idle_throughput(
    backend: Backend, trials: Trials, title: str, plain: Job, stack: str, count: int, goal: float
) -> None:
    """`count` requests at once under `stack`, which changes nothing, and as many without it."""
    jobs = {"stack": replace(plain, controllers=stack), "plain requests": plain}
    backend.run([replace(jobs["stack"], max_tokens=4)] * count)
    batches = trials.interleave({k: partial(backend.run, [job] * count) for k, job in jobs.items()})
    ours, theirs = ([batch.tokens / batch.seconds for batch in batches[name]] for name in jobs)
    mine, stock = ([reply.text for b in batches[name] for reply in b.replies] for name in jobs)
    measure, baseline = f"{title}, {count} at once", ("plain requests", theirs)
    trials.add(measure, "tokens/s", ours, baseline, goal=at_least(goal), replies=(mine, stock))

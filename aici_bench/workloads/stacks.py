"""A stack of three, against each of its members alone."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from aici_bench.backend import Backend, Job, new_salt
from aici_bench.measure import Trials, at_least
from aici_bench.workloads.latency import PROMPT

STACK: list[dict[str, Any]] = [
    {"name": "reasoning-budget", "arg": {"max_tokens": 4, "wrap_up": ""}},
    {"name": "ban-phrases", "arg": {"phrases": ["delve", "As an AI", "tapestry"]}},
    {"name": "dry"},
]


def throughput(backend: Backend, trials: Trials) -> None:
    count, length = (32, 128) if backend.name == "simulated" else (4, 24)

    def tokens_per_second(stack: list[dict[str, Any]]) -> float:
        job = Job(PROMPT, length, controllers=json.dumps(stack))
        batch = backend.run([replace(job, salt=new_salt())] * count)
        return sum(reply.tokens for reply in batch.replies) / batch.seconds

    stacks = {"stack": STACK} | {entry["name"]: [entry] for entry in STACK}
    tokens_per_second(STACK)
    rates = trials.interleave({name: partial(tokens_per_second, s) for name, s in stacks.items()})
    ours = rates.pop("stack")
    slowest = min(rates, key=lambda name: sum(rates[name]))
    baseline = f"{slowest} alone", rates[slowest]
    trials.add(f"A stack of three, {count} at once", "tokens/s", ours, baseline, goal=at_least(0.9))

"""`agent-guard` on replies that have no fault, against the same requests without it."""

import json
from dataclasses import replace
from functools import partial
from statistics import median

from aici_bench import rewriting
from aici_bench.backend import Backend, Job
from aici_bench.measure import Trials, at_most
from aici_bench.workloads.constrained import record
from aici_bench.workloads.latency import Timed, alone, report
from aici_bench.workloads.stacks import idle_throughput

GUARD = json.dumps([{"name": "agent-guard"}])
_TEXT = {"type": "string"}
_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": record(**fields)}}
    for name, fields in {
        "read_file": {"path": _TEXT},
        "edit_file": {"path": _TEXT, "old_string": _TEXT, "new_string": _TEXT},
        "run": {"command": _TEXT},
    }.items()
]
_TURN = Job(rewriting.QUESTION, rewriting.MAX_TOKENS, chat=True, tools=_TOOLS)
_FILES_IN_LONG_CHAT = 305  # 100,000 tokens
# Tokenizing a long chat takes a time that varies by more than the guard adds.
_TRIES = 9


def idle_guard(backend: Backend, trials: Trials) -> None:
    idle_throughput(backend, trials, "An idle `agent-guard`", _TURN, GUARD, 40, goal=0.97)

    plain = replace(_TURN, prompt=rewriting.FILE * _FILES_IN_LONG_CHAT + _TURN.prompt, max_tokens=1)
    jobs = {"controller": replace(plain, controllers=GUARD), "plain request": plain}
    prompt_tokens = backend.run([plain]).replies[0].prompt_tokens  # it is in the cache from now on

    def typical(job: Job) -> Timed:
        tries = [alone(backend, job) for _ in range(_TRIES)]
        return Timed(median(each.ms for each in tries), tries[0].text)

    runs = trials.interleave({name: partial(typical, job) for name, job in jobs.items()})
    measure = f"An idle `agent-guard`, one token after {prompt_tokens:,} of conversation"
    report(trials, measure, runs, ["plain request"], at_most(10), "difference")

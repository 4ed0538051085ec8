"""Workloads that time the engine's steps, which only the simulated back end can see."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

from aici_bench.backend import Job, new_salt
from aici_bench.measure import Trials, at_least, at_most
from aici_bench.simulation.simulated import Simulated
from aici_bench.workloads import programs
from aici_bench.workloads.latency import PROMPT

if TYPE_CHECKING:
    from aici_bench.simulation.engine import Steady

ENDLESS = 8000  # tokens; `Engine.steady` ends a job long before
PLAIN = Job(PROMPT, ENDLESS)
NEW_MASKS = programs.job(programs.NEW_MASKS, PROMPT, ENDLESS, think_s=0)
# What may follow a word depends on its place in the sentence.
SENTENCES = """start: sentence+ " END"
sentence: WORD WORD ","? WORD ";"? WORD "."?
WORD: / [a-z]+/
"""


def plain(backend: Simulated, trials: Trials) -> None:
    engines = {"plugin on": backend.engine(), "plugin off": backend.engine(plugin=False)}
    states = trials.interleave({k: partial(e.steady, [PLAIN] * 64, 64) for k, e in engines.items()})
    on, off = (_throughputs(states[name], 64) for name in engines)
    replies = written(*states.values())
    baseline = "plugin off", off
    trials.add("64 plain requests", "tokens/s", on, baseline, goal=at_least(0.99), replies=replies)


def masks(backend: Simulated, trials: Trials) -> None:
    jobs = {"controller": NEW_MASKS, "plain": PLAIN}
    rows = (10, False, at_most(0.15)), (40, False, at_most(0.4)), (40, True, None)
    for count, synchronous, goal in rows:
        engine = backend.engine(synchronous=synchronous)
        states = trials.interleave(
            {name: partial(engine.steady, [job] * count, 50) for name, job in jobs.items()}
        )
        measure = f"Step with {count} new masks, each from a process"
        measure += ", synchronous scheduler" if synchronous else ""
        ours, theirs = (_ms(states[name], lambda state: state.round_s) for name in jobs)
        baseline, replies = ("plain requests", theirs), written(*states.values())
        trials.add(measure, "ms", ours, baseline, "difference", goal, replies=replies)


def free(backend: Simulated, trials: Trials) -> None:
    def builtin(name: str, **arg: object) -> Job:
        return Job(PROMPT, ENDLESS, controller=name, controller_arg=json.dumps(arg))

    stop_at = programs.job(programs.GENERATE, PROMPT, ENDLESS, stop_at="\n\n", max_tokens=None)
    string = {"type": "string", "minLength": 100 * ENDLESS}
    idle = {
        "stop_at": stop_at,
        "ban-phrases": builtin("ban-phrases", phrases=["delve", "As an AI"]),
        "a regex": builtin("grammar", lark=r"start: /[^\n]+\n\n/"),
    }
    # These change the text, so plain requests are no baseline for them.
    active = {
        "a ban that fires once in 17 tokens": builtin("ban-phrases", phrases=[" stone houses"]),
        "a long JSON string": builtin("json", schema=string),
    }
    jobs = {**idle, **active, "plain": PLAIN}
    for drafts in False, True:
        steady = partial(backend.engine(drafts=drafts).steady, rounds=128 if drafts else 48)
        states = trials.interleave({k: partial(steady, [job] * 64) for k, job in jobs.items()})
        plain = states.pop("plain")
        for name, ours in states.items():
            measure = f"64 with {name}" + (", speculative decoding" if drafts else "")
            rates, baseline = _throughputs(ours, 64), ("plain requests", _throughputs(plain, 64))
            if name in active:
                trials.add(measure, "tokens/s", rates)
            else:
                replies = written(ours, plain)
                trials.add(
                    measure, "tokens/s", rates, baseline, goal=at_least(0.97), replies=replies
                )


def drafts(backend: Simulated, trials: Trials) -> None:
    arg = json.dumps({"lark": SENTENCES})
    jobs = {"ours": Job(PROMPT, ENDLESS, controller="grammar", controller_arg=arg)}
    for name in backend.grammar_backends:
        jobs[name] = Job(PROMPT, ENDLESS, constraint={"grammar": SENTENCES}, grammar_backend=name)
    steady = partial(backend.engine(drafts=True).steady, rounds=96)
    for count in 16, 64:
        states = trials.interleave({k: partial(steady, [job] * count) for k, job in jobs.items()})
        rates = {name: _throughputs(each, count) for name, each in states.items()}
        best = max(backend.grammar_backends, key=lambda name: median(rates[name]))
        measure = f"{count} with a grammar whose mask changes, speculative decoding"
        replies = written(states["ours"], states[best])
        trials.add(measure, "tokens/s", rates["ours"], (best, rates[best]), replies=replies)


def long_edit(backend: Simulated, trials: Trials) -> None:
    engine = backend.engine()

    def cpu_s(context: int, edit: str) -> float:
        job = programs.job(programs.EDITS, " word" * context, ENDLESS, new_salt(), edit=edit)
        state = engine.steady([job], 100)
        return state.cpu_s / state.passes

    def cost_ms(context: int, edit: str) -> float:
        return 1000 * (cpu_s(context, edit) - cpu_s(context, ""))

    for edit in "forced text", "a backtrack":
        costs = trials.interleave({edit: partial(cost_ms, 32000, edit)})[edit]
        trials.add(f"Engine's CPU time for {edit} at 32k tokens", "ms", costs, goal=at_most(0.5))


def memory(backend: Simulated, trials: Trials) -> None:
    job = programs.job(programs.GENERATE, PROMPT, ENDLESS, regex=r"[^\n]+\n\n", max_tokens=None)
    states = trials.interleave({"regex": partial(backend.engine().steady, [job] * 64, 4)})["regex"]
    sizes = [state.pss_bytes / 1e6 for state in states]
    trials.add("PSS of one of 64 programs under a regex", "MB", sizes, goal=at_most(5))


def slow_neighbour(backend: Simulated, trials: Trials) -> None:
    measure = partial(backend.engine().steady, [PLAIN] * 16, 100)
    arms = {"alone": measure}
    for ms in 20, 200:
        slow = programs.job(programs.NEW_MASKS, PROMPT, ENDLESS, think_s=ms / 1000)
        arms[f"{ms} ms"] = partial(measure, beside=[slow])
    states = trials.interleave(arms)
    alone = states.pop("alone")
    for name, beside in states.items():
        title = f"16 plain requests beside a controller that takes {name}"
        rates, baseline = _throughputs(beside, 16), ("alone", _throughputs(alone, 16))
        replies = written(beside, alone)
        trials.add(title, "tokens/s", rates, baseline, goal=at_least(0.9), replies=replies)


def written(ours: Sequence["Steady"], theirs: Sequence["Steady"]) -> tuple[list[Any], list[Any]]:
    """The tokens of each side's replies, as far as both got before they were ended."""
    mine, others = ([reply for state in side for reply in state.replies] for side in (ours, theirs))
    pairs = list(zip(mine, others, strict=True))
    return [a[: len(b)] for a, b in pairs], [b[: len(a)] for a, b in pairs]


def _throughputs(states: Sequence["Steady"], count: int) -> list[float]:
    return [count / state.round_s for state in states]


def _ms(states: Sequence["Steady"], seconds: Callable[["Steady"], float]) -> list[float]:
    return [1000 * seconds(state) for state in states]

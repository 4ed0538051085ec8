"""Workloads that time the engine's steps, which only the simulated back end can see."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from aici_bench import programs
from aici_bench.backend import Job, new_salt
from aici_bench.latency import PROMPT
from aici_bench.measure import Trials, at_least, at_most
from aici_bench.simulated import Simulated

if TYPE_CHECKING:
    from aici_bench.engine import Steady

ENDLESS = 8000  # tokens; `Engine.steady` ends a job long before
PLAIN = Job(PROMPT, ENDLESS)
NEW_MASKS = programs.job(programs.NEW_MASKS, PROMPT, ENDLESS, think_s=0)


def plain(backend: Simulated, trials: Trials) -> None:
    engines = {"plugin on": backend.engine(), "plugin off": backend.engine(plugin=False)}
    states = trials.interleave({k: partial(e.steady, [PLAIN] * 64, 64) for k, e in engines.items()})
    on, off = (_throughputs(states[name], 64) for name in engines)
    trials.add("64 plain requests", "tokens/s", on, ("plugin off", off), goal=at_least(0.99))


def masks(backend: Simulated, trials: Trials) -> None:
    goals = {10: at_most(0.15), 40: at_most(0.4), 256: None}
    for synchronous in False, True:
        engine = backend.engine(synchronous=synchronous)
        scheduler = "synchronous" if synchronous else "asynchronous"
        for count, goal in goals.items():
            jobs = {"controller": NEW_MASKS, "plain": PLAIN}
            rounds = 12 if count > 40 else 100
            states = trials.interleave(
                {name: partial(engine.steady, [job] * count, rounds) for name, job in jobs.items()}
            )
            measure = f"Step with {count} new masks, {scheduler}"
            ours, theirs = (_ms(states[name], lambda state: state.round_s) for name in jobs)
            trials.add(measure, "ms", ours, ("plain requests", theirs), "difference", goal)
            if not synchronous:
                measure = f"Engine's CPU time for {count} new masks"
                ours, theirs = (_ms(states[name], lambda state: state.cpu_s) for name in jobs)
                trials.add(measure, "ms", ours, ("plain requests", theirs), "difference")


def free(backend: Simulated, trials: Trials) -> None:
    stop_at = programs.job(programs.GENERATE, PROMPT, ENDLESS, stop_at="\n\n", max_tokens=None)
    phrases = json.dumps({"phrases": ["delve", "As an AI"]})
    banning = Job(PROMPT, ENDLESS, controller="ban-phrases", controller_arg=phrases)
    jobs = {"stop_at": stop_at, "ban-phrases": banning, "plain": PLAIN}
    for drafts in False, True:
        engine = backend.engine(drafts=drafts)
        rounds = 128 if drafts else 64
        states = trials.interleave(
            {name: partial(engine.steady, [job] * 64, rounds) for name, job in jobs.items()}
        )
        baseline = "plain requests", _throughputs(states.pop("plain"), 64)
        for name, ours in states.items():
            measure = f"64 with {name}" + (", speculative decoding" if drafts else "")
            trials.add(measure, "tokens/s", _throughputs(ours, 64), baseline, goal=at_least(0.97))


def long_edit(backend: Simulated, trials: Trials) -> None:
    engine = backend.engine()

    def cost_ms(context: int) -> float:
        def cpu_s(edit: bool) -> float:
            job = programs.job(programs.EDITS, " word" * context, ENDLESS, new_salt(), edit=edit)
            state = engine.steady([job], 100)
            return state.cpu_s / state.passes

        return 1000 * (cpu_s(edit=True) - cpu_s(edit=False))

    costs = trials.interleave({"32k": partial(cost_ms, 32000), "3k": partial(cost_ms, 3000)})
    measure = "Engine's CPU time for an edit at 32k tokens"
    trials.add(measure, "ms", costs["32k"], goal=at_most(0.5))
    trials.add(measure, "ms", costs["32k"], ("at 3k tokens", costs["3k"]), goal=at_most(2))


def memory(backend: Simulated, trials: Trials) -> None:
    job = programs.job(programs.GENERATE, PROMPT, ENDLESS, regex=r"[^\n]+\n\n", max_tokens=None)
    for count in 64, 256:
        measure = partial(backend.engine().steady, [job] * count, 4)
        states = trials.interleave({"regex": measure})["regex"]
        sizes = [state.pss_bytes / 1e6 for state in states]
        trials.add(f"PSS of one of {count} sequences under a regex", "MB", sizes, goal=at_most(5))
        starts = _ms(states, lambda state: state.start_s)
        trials.add(f"{count} runs until each has a token", "ms", starts)


def slow_neighbour(backend: Simulated, trials: Trials) -> None:
    measure = partial(backend.engine().steady, [PLAIN] * 16, 100)
    arms = {"alone": measure}
    for ms in 20, 200:
        slow = programs.job(programs.NEW_MASKS, PROMPT, ENDLESS, think_s=ms / 1000)
        arms[f"{ms} ms"] = partial(measure, beside=[slow])
    states = trials.interleave(arms)
    alone = "alone", _throughputs(states.pop("alone"), 16)
    for name, beside in states.items():
        title = f"16 plain requests beside a controller that takes {name}"
        trials.add(title, "tokens/s", _throughputs(beside, 16), alone, goal=at_least(0.9))


def kv_copy(backend: Simulated, trials: Trials) -> None:
    counts = trials.interleave({"copy": backend.positions_copied_in_a_step})["copy"]
    trials.add("KV of an 8B model copied in 10 ms, in host memory", "positions", counts)


def _throughputs(states: Sequence["Steady"], count: int) -> list[float]:
    return [count / state.round_s for state in states]


def _ms(states: Sequence["Steady"], seconds: Callable[["Steady"], float]) -> list[float]:
    return [1000 * seconds(state) for state in states]

"""Workloads that time whole requests. They run on both back ends."""

from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

from aici_bench.backend import Backend, Batch, BenchError, Job, new_salt
from aici_bench.measure import Trials, at_most
from aici_bench.workloads import programs

PROMPT = "Here is a short story about a river."
REVIEW = "The soup was cold, but the waiter was kind and the bill was small.\nRatings out of 5"
LABELS = [f"\nThe rating for {topic} is " for topic in ("food", "service", "price", "comfort")]
RATING = "[1-5]"
# Each starts with another token, so that the forks share nothing after it.
OPENINGS = [" Then,", " Later,", " But,", " Also,", " Still,", " Now,", " Again,", " Soon,"]


def first_run(backend: Backend, trials: Trials) -> None:
    measure = "First controlled request"
    if not backend.is_fresh():
        trials.skip(measure, "it needs a server on which no controller has run yet")
        return
    # vLLM's own first request is slow too, which is not what this measures.
    backend.run([Job(PROMPT, 2, new_salt())])

    def run() -> float:
        return _ms(backend.run([programs.job(programs.EVERY_PATH, PROMPT, 8, new_salt())]))

    first = run()
    later = trials.interleave({"later": run})["later"]
    trials.add(measure, "ms", [first], ("a later one", [median(later)]), goal=at_most(1.2))


def start(backend: Backend, trials: Trials) -> None:
    one_token = programs.job(programs.GENERATE, PROMPT, 4, max_tokens=1)
    backend.run([one_token])
    times = trials.interleave(
        {
            "controller": lambda: _ms(backend.run([one_token])),
            "plain": lambda: _ms(backend.run([Job(PROMPT, 1)])),
        }
    )
    plain = "plain request", times["plain"]
    trials.add("A run of one token", "ms", times["controller"], plain, "difference", at_most(10))

    count = 32

    def forks(count: int) -> float:
        return _ms(backend.run([programs.job(programs.SHORT_FORKS, PROMPT, 4, count=count)]))

    times = trials.interleave({"forks": partial(forks, count), "no forks": partial(forks, 0)})
    each = [(a - b) / count for a, b in zip(times["forks"], times["no forks"], strict=True)]
    trials.add("A fork, from the call to its exit", "ms", each, goal=at_most(3))


def template(backend: Backend, trials: Trials) -> None:
    def program(salt: str) -> Job:
        return programs.job(programs.TEMPLATE, REVIEW, 64, salt, labels=LABELS, regex=RATING)

    def field(text: str, salt: str, grammar: str) -> Job:
        constraint = {"regex": RATING} if grammar else None
        return Job(text, 1, salt, constraint=constraint, grammar_backend=grammar)

    def loop(grammar: str) -> float:
        text, salt, total = REVIEW, new_salt(), 0.0
        for label in LABELS:
            batch = backend.run([field(text + label, salt, grammar)])
            text, total = text + label + batch.replies[0].text, total + _ms(batch)
        return total

    def one_regex(grammar: str) -> float:
        whole = {"regex": "".join(label.replace("\n", r"\n") + RATING for label in LABELS)}
        return _ms(
            backend.run([Job(REVIEW, 128, new_salt(), constraint=whole, grammar_backend=grammar)])
        )

    grammars = backend.grammar_backends
    backend.run([field(REVIEW, new_salt(), grammar) for grammar in grammars])
    passes = []

    def controller() -> float:
        batch = backend.run([program(new_salt())])
        passes.append(batch.replies[0].usage.steps)
        return _ms(batch)

    loops = {f"client loop, {grammar}": partial(loop, grammar) for grammar in grammars}
    regexes = {f"one regex, {grammar}": partial(one_regex, grammar) for grammar in grammars}
    arms: dict[str, Callable[[], float]] = {"controller": controller, **loops, **regexes}
    # It may say anything, but no loop can be faster.
    floor = "client loop, no constraint"
    times = trials.interleave(arms | {floor: partial(loop, "")})
    goal = at_most(0.85 if backend.name == "simulated" else 0.9)
    ours = times["controller"]
    trials.add("Four-field template", "ms", ours, fastest(times, loops), goal=goal)
    trials.add("Four-field template", "ms", ours, (floor, times[floor]))
    trials.add("Four-field template", "ms", ours, fastest(times, regexes))
    trials.add("Four-field template, forward passes", "passes", passes, goal=at_most(4))


def fork(backend: Backend, trials: Trials) -> None:
    lead, length = 3, 4
    arg = {"lead": lead, "length": length, "openings": OPENINGS}

    def loop() -> float:
        salt = new_salt()
        first = backend.run([Job(REVIEW, lead, salt)])
        text = REVIEW + first.replies[0].text
        return _ms(first) + _ms(backend.run([Job(text + o, length, salt) for o in OPENINGS]))

    goal = at_most(0.7 if backend.name == "live" else 1)
    ours, theirs, surplus = _against_loop(backend, trials, programs.FORK, arg, loop)
    trials.add("8-way fork", "ms", ours, ("client loop", theirs), goal=goal)
    trials.add("8-way fork, positions computed in vain", "positions", surplus, goal=at_most(0))


def backtrack(backend: Backend, trials: Trials) -> None:
    lead, length = 3, 3
    arg = {"lead": lead, "length": length, "opening": OPENINGS[0]}

    def loop() -> float:
        salt = new_salt()
        first = backend.run([Job(REVIEW, lead, salt)])
        text = REVIEW + first.replies[0].text
        rest = [backend.run([Job(text + more, length, salt)]) for more in ("", OPENINGS[0])]
        return sum(map(_ms, [first, *rest]))

    ours, theirs, surplus = _against_loop(backend, trials, programs.BACKTRACK, arg, loop)
    trials.add("Backtrack", "ms", ours, ("client loop", theirs))
    trials.add("Backtrack, positions computed in vain", "positions", surplus, goal=at_most(0))


def _against_loop(
    backend: Backend, trials: Trials, body: str, arg: dict[str, Any], loop: Callable[[], float]
) -> tuple[list[float], list[float], list[int]]:
    """The controller's times, the loop's, and the positions computed beyond those needed."""
    surplus = []

    def controller() -> float:
        batch = backend.run([programs.job(body, REVIEW, 64, new_salt(), **arg)])
        reply = batch.replies[0]
        if reply.result is None:
            raise BenchError("the controller was stopped before its end")
        surplus.append(reply.usage.computed_tokens - reply.result["needed"])
        return _ms(batch)

    times = trials.interleave({"controller": controller, "client loop": loop})
    return times["controller"], times["client loop"], surplus


def fastest(times: dict[str, list[float]], among: Iterable[str]) -> tuple[str, list[float]]:
    name = min(among, key=lambda name: median(times[name]))
    return name, times[name]


def _ms(batch: Batch) -> float:
    return 1000 * batch.seconds

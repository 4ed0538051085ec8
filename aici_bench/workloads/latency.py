"""Workloads that time whole requests. They run on both back ends."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from aici_bench.backend import Backend, Batch, BenchError, Job, new_salt
from aici_bench.measure import Comparison, Goal, Trials, at_most
from aici_bench.workloads import programs

PROMPT = "Here is a short story about a river."
REVIEW = "The soup was cold, but the waiter was kind and the bill was small.\nRatings out of 5"
LABELS = [f"\nThe rating for {topic} is " for topic in ("food", "service", "price", "comfort")]
RATING = "[1-5]"
# Each starts with another token, so that the forks share nothing after it.
OPENINGS = [" Then,", " Later,", " But,", " Also,", " Still,", " Now,", " Again,", " Soon,"]


class Timed(NamedTuple):
    ms: float
    text: str | tuple[str, ...]  # that of each fork, if there are several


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
    jobs = {"controller": one_token, "plain request": Job(PROMPT, 1)}
    runs = trials.interleave({name: partial(alone, backend, job) for name, job in jobs.items()})
    report(trials, "A run of one token", runs, ["plain request"], at_most(10), "difference")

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
        return Job(text, 1, salt, constraint={"regex": RATING}, grammar_backend=grammar)

    def loop(grammar: str) -> Timed:
        text, salt, total = "", new_salt(), 0.0
        for label in LABELS:
            batch = backend.run([field(REVIEW + text + label, salt, grammar)])
            text, total = text + label + batch.replies[0].text, total + _ms(batch)
        return Timed(total, text)

    def one_regex(grammar: str) -> Timed:
        whole = {"regex": "".join(label.replace("\n", r"\n") + RATING for label in LABELS)}
        job = Job(REVIEW, 128, new_salt(), constraint=whole, grammar_backend=grammar)
        return alone(backend, job)

    grammars = backend.grammar_backends
    backend.run([field(REVIEW, new_salt(), grammar) for grammar in grammars])
    passes = []

    def controller() -> Timed:
        batch = backend.run([program(new_salt())])
        passes.append(batch.replies[0].usage.steps)
        return Timed(_ms(batch), batch.replies[0].text)

    loops = {f"client loop, {grammar}": partial(loop, grammar) for grammar in grammars}
    regexes = {f"one regex, {grammar}": partial(one_regex, grammar) for grammar in grammars}
    arms: dict[str, Callable[[], Timed]] = {"controller": controller, **loops, **regexes}
    runs = trials.interleave(arms)
    goal = at_most(0.85 if backend.name == "simulated" else 0.9)
    report(trials, "Four-field template", runs, loops, goal)
    report(trials, "Four-field template", runs, regexes, None)
    trials.add("Four-field template, forward passes", "passes", passes, goal=at_most(4))


def fork(backend: Backend, trials: Trials) -> None:
    lead, length = 3, 4
    arg = {"lead": lead, "length": length, "openings": OPENINGS}

    def loop() -> Timed:
        first = alone(backend, Job(REVIEW, lead, salt := new_salt()))
        starts = [f"{first.text}{opening}" for opening in OPENINGS]
        rest = backend.run([Job(REVIEW + start, length, salt) for start in starts])
        texts = (start + reply.text for start, reply in zip(starts, rest.replies, strict=True))
        return Timed(first.ms + _ms(rest), tuple(sorted(texts)))

    goal = at_most(0.7 if backend.name == "live" else 1)
    _against_loop(backend, trials, "8-way fork", programs.FORK, arg, loop, goal)


def backtrack(backend: Backend, trials: Trials) -> None:
    lead, length = 3, 3
    arg = {"lead": lead, "length": length, "opening": OPENINGS[0]}

    def loop() -> Timed:
        first = alone(backend, Job(REVIEW, lead, salt := new_salt()))
        dropped = alone(backend, Job(f"{REVIEW}{first.text}", length, salt))
        start = f"{first.text}{OPENINGS[0]}"
        kept = alone(backend, Job(REVIEW + start, length, salt))
        return Timed(first.ms + dropped.ms + kept.ms, (f"{start}{kept.text}",))

    _against_loop(backend, trials, "Backtrack", programs.BACKTRACK, arg, loop, None)


def classify(backend: Backend, trials: Trials) -> None:
    """Stock has nothing that scores whole labels, so there is no baseline."""
    arg = json.dumps({"labels": ["good", "bad", "mixed", "not a review"]})

    def run() -> float:
        return _ms(backend.run([Job(REVIEW, 16, new_salt(), "classify", arg)]))

    trials.add("`classify` among four labels", "ms", trials.interleave({"ours": run})["ours"])


def _against_loop(
    backend: Backend,
    trials: Trials,
    title: str,
    body: str,
    arg: dict[str, Any],
    loop: Callable[[], Timed],
    goal: Goal | None,
) -> None:
    surplus = []  # the positions computed beyond those needed

    def controller() -> Timed:
        batch = backend.run([programs.job(body, REVIEW, 64, new_salt(), **arg)])
        reply = batch.replies[0]
        if reply.result is None:
            raise BenchError("the controller was stopped before its end")
        surplus.append(reply.usage.computed_tokens - reply.result["needed"])
        return Timed(_ms(batch), tuple(sorted(reply.forks)))

    runs = trials.interleave({"controller": controller, "client loop": loop})
    report(trials, title, runs, ["client loop"], goal)
    trials.add(f"{title}, positions computed in vain", "positions", surplus, goal=at_most(0))


def report(
    trials: Trials,
    measure: str,
    runs: dict[str, list[Timed]],
    rivals: Iterable[str],
    goal: Goal | None,
    comparison: Comparison = "ratio",
) -> None:
    """The arm named "controller" against the fastest of `rivals`."""
    times = {name: [run.ms for run in each] for name, each in runs.items()}
    baseline = fastest(times, rivals)
    ours, theirs = ([run.text for run in runs[name]] for name in ("controller", baseline[0]))
    trials.add(measure, "ms", times["controller"], baseline, comparison, goal, "", (ours, theirs))


def alone(backend: Backend, job: Job) -> Timed:
    batch = backend.run([job])
    return Timed(_ms(batch), batch.replies[0].text)


def fastest(times: dict[str, list[float]], among: Iterable[str]) -> tuple[str, list[float]]:
    name = min(among, key=lambda name: median(times[name]))
    return name, times[name]


def _ms(batch: Batch) -> float:
    return 1000 * batch.seconds

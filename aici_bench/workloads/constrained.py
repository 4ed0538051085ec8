"""A regex against vLLM's structured outputs, and how any constraint is compared with them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import Any

from aici_bench.backend import Backend, Batch, Job
from aici_bench.measure import Goal, Trials, at_most
from aici_bench.workloads import programs
from aici_bench.workloads.latency import PROMPT, fastest

# No model says the last word, so every reply runs to its limit.
WORDS = r"( [a-z]+[,.]?)+ THE_END"
OURS, NGRAMS = "controller", "n-gram speculation"
# Enough to bring every schema of the documents to each shared worker, and to the baseline.
WARM_UP_JOBS = 20

Pair = tuple[Job, Job]  # ours, and the baseline's


def record(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields)}


def regex(backend: Backend, trials: Trials) -> None:
    length = 64 if backend.name == "simulated" else 6
    for count in _counts(backend):
        measure = f"Regex through `grammar`, {length} tokens, {count} at once"
        compare(backend, trials, measure, _staggered(_words_job(length), count), at_most(1.03))
    program = programs.job(programs.GENERATE, PROMPT, length, regex=WORDS, max_tokens=length)
    measure = f"Regex in a Python program, {length} tokens, 40 at once"
    pairs = _staggered(replace(program, completion=True), 40)
    compare(backend, trials, measure, pairs, at_most(1.1))


def burst(backend: Backend, trials: Trials) -> None:
    count = _counts(backend)[-1]
    pairs = _staggered(_words_job(1), count)
    compare(backend, trials, f"{count} runs until each has a token", pairs, at_most(1.2))


def arms_of(backend: Backend, pair: Pair) -> dict[str, Job]:
    ours, theirs = pair
    names = backend.grammar_backends
    return {OURS: ours} | {name: replace(theirs, grammar_backend=name) for name in names}


def compare(
    backend: Backend,
    trials: Trials,
    measure: str,
    pairs: Sequence[Pair],
    goal: Goal | None,
    renew: Callable[[Job], Job] = lambda job: job,
    in_turn: bool = False,
    ngrams: bool = False,
) -> None:
    """Time all the jobs of each side, against the fastest of the baseline's grammar back ends.

    With `ngrams`, a second row is against the first of them under vLLM's n-gram speculation.
    """
    arms = [arms_of(backend, pair) for pair in pairs]
    for each in arms if ngrams else ():
        each[NGRAMS] = replace(each[backend.grammar_backends[0]], ngrams=True)

    def run(name: str) -> Batch:
        jobs = [renew(each[name]) for each in arms]
        if not in_turn:
            return backend.run(jobs)
        alone = [backend.run([job]) for job in jobs]
        return Batch(sum(batch.seconds for batch in alone), [batch.replies[0] for batch in alone])

    # Each side at its best has seen the grammars before, unless they are renewed.
    for name in arms[0]:
        backend.run([renew(each[name]) for each in arms[:WARM_UP_JOBS]])
    batches = trials.interleave({name: partial(run, name) for name in arms[0]})
    times = {name: [1000 * batch.seconds for batch in each] for name, each in batches.items()}
    goals = {fastest(times, backend.grammar_backends)[0]: goal}
    for rival, bound in (goals | ({NGRAMS: at_most(1)} if ngrams else {})).items():
        ours, theirs = ([r for b in batches[name] for r in b.replies] for name in (OURS, rival))
        note = f"{mean(reply.tokens for reply in theirs):.0f} tokens a reply"
        replies = [reply.text for reply in ours], [reply.text for reply in theirs]
        baseline = rival, times[rival]
        trials.add(measure, "ms", times[OURS], baseline, goal=bound, note=note, replies=replies)


def _counts(backend: Backend) -> list[int]:
    return [16, 40, 256] if backend.name == "simulated" else [16, 40]


def _words_job(length: int) -> Job:
    arg = json.dumps({"lark": f"start: /{WORDS}/"})
    return Job(PROMPT, length, controller="grammar", controller_arg=arg, completion=True)


def _staggered(ours: Job, count: int) -> list[Pair]:
    """With prompts of one length the simulated model would write the same reply to all."""
    prompts = (PROMPT + " now" * (n % 17) for n in range(count))
    return [
        (replace(ours, prompt=prompt), Job(prompt, ours.max_tokens, constraint={"regex": WORDS}))
        for prompt in prompts
    ]

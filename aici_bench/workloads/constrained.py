"""Regexes and schemas, against vLLM's structured outputs. Every reply is checked."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean, median
from typing import Any

import jsonschema_rs
import regex as partial_re

from aici_bench.backend import Backend, Batch, BenchError, Job, Reply, new_salt
from aici_bench.measure import Goal, Trials, at_least, at_most
from aici_bench.workloads import programs
from aici_bench.workloads.latency import PROMPT, fastest

# No model says the last word, so every arm generates the same number of tokens.
WORDS = r"( [a-z]+[,.]?)+ THE_END"
_MAX_JSON_TOKENS = 400
_OURS = "controller"
_SUSTAINED_S = 3.0
_PACE = 1.2

Rates = tuple[float, float]  # requests, and tokens of the streams, in a second


def record(**fields: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def text(length: int) -> dict[str, Any]:
    return {"type": "string", "maxLength": length}


PERSON = record(
    name=text(16), role={"enum": ["pilot", "cook", "guide"]}, retired={"type": "boolean"}
)
ORDER = record(
    order_id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
    customer=record(full_name=text(24), loyalty_member={"type": "boolean"}),
    line_items={
        "type": "array",
        "items": record(
            product=text(20), quantity={"type": "integer", "minimum": 1, "maximum": 99}
        ),
        "minItems": 1,
        "maxItems": 2,
    },
    shipping_method={"enum": ["standard", "express", "pickup"]},
)


def regex(backend: Backend, trials: Trials) -> None:
    length = 64 if backend.name == "simulated" else 6
    theirs = Job(PROMPT, length, constraint={"regex": WORDS})
    check = partial(_check_words, length)
    rivals = backend.grammar_backends
    for count in _counts(backend):
        measure = f"Regex through `grammar`, {length} tokens, {count} at once"
        jobs = [(_words_job(length), theirs, check)] * count
        rivals = _compare(backend, trials, measure, jobs, at_most(1.03), rivals)
    program = programs.job(programs.GENERATE, PROMPT, length, regex=WORDS, max_tokens=length)
    jobs = [(replace(program, completion=True), theirs, check)] * 40
    measure = f"Regex in a Python program, {length} tokens, 40 at once"
    _compare(backend, trials, measure, jobs, at_most(1.1), rivals)


def burst(backend: Backend, trials: Trials) -> None:
    count = _counts(backend)[-1]
    case = _words_job(1), Job(PROMPT, 1, constraint={"regex": WORDS}), partial(_check_words, 1)
    _compare(backend, trials, f"{count} runs until each has a token", [case] * count, at_most(1.2))


def json_schema(backend: Backend, trials: Trials) -> None:
    goal = at_most(0.85 if backend.name == "simulated" else 0.7)
    case = _json_case(PERSON, _whitespace(backend))
    for count in _counts(backend):
        _compare(backend, trials, f"JSON, three short keys, {count} at once", [case] * count, goal)


def new_schemas(backend: Backend, trials: Trials) -> None:
    whitespace = _whitespace(backend)
    cases = [_json_case(schema, whitespace) for schema in trials.schemas or [ORDER] * 16]
    if trials.schemas:
        usable = (case for case in cases if _all_can_write(backend, case))
        if not (cases := list(itertools.islice(usable, 16))):
            raise BenchError("no schema of the file gave valid JSON on every side")
    measure = f"JSON, {len(cases)} at once, each schema new to the server"
    _compare(backend, trials, measure, cases, None, renew=_as_new)


def sustained(backend: Backend, trials: Trials) -> None:
    case = _json_case(PERSON, _whitespace(backend))
    clients, streams = 32, 16
    stream = Job(PROMPT, 50, stream=True)

    def run(job: Job) -> Rates:
        batches = backend.sustain(_staggered([job] * clients + [stream] * streams), _SUSTAINED_S)
        for batch in batches[:clients]:
            for reply in batch.replies:
                _check(case, job.grammar_backend or _OURS, reply)
        rates = [len(batch.replies) / batch.seconds for batch in batches]
        return sum(rates[:clients]), sum(rates[clients:]) * stream.max_tokens

    def report(title: str, beside: str, ours: list[Rates], theirs: list[Rates]) -> None:
        rows = (title, "requests/s", 1.15), (beside, "tokens/s", 1)
        for index, (measure, unit, least) in enumerate(rows):
            baseline = best, [each[index] for each in theirs]
            trials.add(
                measure, unit, [each[index] for each in ours], baseline, goal=at_least(least)
            )

    arms = _arms(backend, case)
    backend.run(list(arms.values()))
    rates = trials.interleave({name: partial(run, job) for name, job in arms.items()})
    served = {name: median(requests for requests, _ in each) for name, each in rates.items()}
    best = max(backend.grammar_backends, key=served.__getitem__)
    title = f"JSON from {clients} clients in turn, beside streams"
    report(title, f"The {streams} plain streams beside them", rates[_OURS], rates[best])

    # Clients that are answered sooner ask more often, which leaves the streams less.
    arms[_OURS] = replace(arms[_OURS], period_s=clients / (_PACE * served[best]))
    rates = trials.interleave({name: partial(run, arms[name]) for name in (_OURS, best)})
    title = f"The same JSON, ours offered at {_PACE} times the baseline's rate"
    report(title, f"The {streams} plain streams beside that", rates[_OURS], rates[best])


# Our job, the baseline's, and a check that raises for a reply that is not valid.
Case = tuple[Job, Job, Callable[[Reply], None]]


def _check(case: Case, side: str, reply: Reply) -> None:
    try:
        case[2](reply)
    except BenchError as error:
        raise BenchError(f"{side}: {error}") from None


def _counts(backend: Backend) -> list[int]:
    return [16, 40, 256] if backend.name == "simulated" else [16, 40]


def _words_job(length: int) -> Job:
    arg = json.dumps({"lark": f"start: /{WORDS}/"})
    return Job(PROMPT, length, controller="grammar", controller_arg=arg, completion=True)


def _check_words(length: int, reply: Reply) -> None:
    if reply.tokens != length or not partial_re.fullmatch(WORDS, reply.text, partial=True):
        raise BenchError(f"{reply.text!r} is not {length} tokens of the regex")


def _whitespace(backend: Backend) -> str:
    """What the server's structured outputs write, which no request can change."""
    _, theirs, _ = _json_case(PERSON, "")
    (reply,) = backend.run([replace(theirs, grammar_backend=backend.grammar_backends[0])]).replies
    is_compact = not partial_re.search(r"\s", partial_re.sub(r'"(\\.|[^"])*"', "", reply.text))
    return "compact" if is_compact else "flexible"


def _json_case(schema: Any, whitespace: str) -> Case:
    def check(reply: Reply) -> None:
        try:
            jsonschema_rs.validate(schema, json.loads(reply.text))
        except ValueError as error:
            raise BenchError(f"{reply.text!r} does not fit its schema: {error}") from None

    arg = json.dumps({"schema": schema, "whitespace": whitespace})
    ours = Job(PROMPT, _MAX_JSON_TOKENS, controller="json", controller_arg=arg, completion=True)
    return ours, Job(PROMPT, _MAX_JSON_TOKENS, constraint={"json": schema}), check


def _as_new(job: Job) -> Job:
    """vLLM keeps grammars by their text, and we keep them by salt."""
    salt = new_salt()
    constraint = job.constraint and {"json": {**job.constraint["json"], "description": salt}}
    return replace(job, salt=salt, constraint=constraint)


def _all_can_write(backend: Backend, case: Case) -> bool:
    try:
        for reply in backend.run([_as_new(job) for job in _arms(backend, case).values()]).replies:
            case[2](reply)
    except (BenchError, TypeError):
        return False
    return True


def _staggered(jobs: Iterable[Job]) -> list[Job]:
    """With prompts of one length the simulated model would write the same reply to all."""
    return [replace(job, prompt=job.prompt + " now" * (n % 17)) for n, job in enumerate(jobs)]


def _arms(backend: Backend, case: Case) -> dict[str, Job]:
    ours, theirs, _ = case
    names = backend.grammar_backends
    return {_OURS: ours} | {name: replace(theirs, grammar_backend=name) for name in names}


def _compare(
    backend: Backend,
    trials: Trials,
    measure: str,
    cases: Sequence[Case],
    goal: Goal | None,
    rivals: Sequence[str] = (),
    renew: Callable[[Job], Job] = lambda job: job,
) -> list[str]:
    """Return the grammar back ends that are worth trying on a larger batch."""
    rivals = rivals or backend.grammar_backends

    def run(name: str) -> Batch:
        batch = backend.run(_staggered(renew(_arms(backend, case)[name]) for case in cases))
        for case, reply in zip(cases, batch.replies, strict=True):
            _check(case, name, reply)
        return batch

    # Each side at its best has seen the grammar before, unless it is renewed.
    arms = _arms(backend, cases[0])
    backend.run([renew(job) for job in arms.values()])
    batches = trials.interleave({name: partial(run, name) for name in (_OURS, *rivals)})
    times = {name: [1000 * batch.seconds for batch in each] for name, each in batches.items()}
    baseline = fastest(times, rivals)
    tokens = (mean(r.tokens for r in batches[name][-1].replies) for name in (_OURS, baseline[0]))
    note = "{:.0f} tokens a reply, against {:.0f}".format(*tokens)
    trials.add(measure, "ms", times[_OURS], baseline, goal=goal, note=note)
    return [name for name in rivals if median(times[name]) < 2 * median(baseline[1])]

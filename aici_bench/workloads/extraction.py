"""JSON from short documents, against vLLM's structured outputs: how fast, and how right."""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.resources import files
from statistics import median
from typing import Any

from aici_bench.backend import Backend, BenchError, Job, new_salt
from aici_bench.extraction import Document, documents
from aici_bench.measure import Trials, at_least, at_most
from aici_bench.workloads.constrained import OURS, WARM_UP_JOBS, Pair, arms_of, compare
from aici_bench.workloads.latency import PROMPT

IDLE_BAN = json.dumps([{"name": "ban-phrases", "arg": {"phrases": ["zqxj"]}}])
_IN_TURN = 6
_SUSTAINED_S = 3.0
_TYPED_MAIN = """
import json
from typing import Annotated

import pydantic
import pyaici.server as aici

async def main():
    name, source = json.loads(aici.get_arg())
    model = globals()[name]
    if source:
        quote = Annotated[str, aici.Quote()]
        kinds = {key: field.annotation for key, field in model.model_fields.items()}
        quoted = {str: quote, list[str]: list[quote]}
        fields = {key: (quoted.get(kind, kind), ...) for key, kind in kinds.items()}
        model = pydantic.create_model(name, **fields)
    await aici.gen(model, source=source)

aici.log_level = 0
aici.start(main())
"""


def under_a_ban(document: Document) -> Job:
    return replace(document.job(), controllers=IDLE_BAN)


def through_json(document: Document) -> Job:
    return _with_json_controller(document.job())


def through_gen(document: Document, quotes: bool = False) -> Job:
    """With `quotes`, each string must be a span of the document."""
    source = files("aici_bench.extraction").joinpath("models.py").read_text(encoding="utf-8")
    arg = json.dumps([document.model, document.text if quotes else None])
    fields: dict[str, Any] = {"controller_arg": source + _TYPED_MAIN, "controller_input": arg}
    return replace(document.job(), constraint=None, controller="pyctrl", completion=True, **fields)


def speed(backend: Backend, trials: Trials) -> None:
    is_simulated = backend.name == "simulated"
    goals = {1: 0.5, 16: 0.65, 40: 0.7, 256: 1.0} if is_simulated else {1: 0.65, 16: 1.05, 40: 1.05}
    # Every side finds the prompts in the cache.
    prompts = [replace(each.job(), max_tokens=1, constraint=None) for each in documents()]
    for ngrams in {False, is_simulated}:
        backend.run([replace(job, ngrams=ngrams) for job in prompts])
    for count, goal in goals.items():
        in_turn = count == 1
        how = "one at a time" if in_turn else f"{count} at once"
        pairs = _pairs(under_a_ban, _IN_TURN if in_turn else count)
        measure = f"`response_format` under an idle ban, {how}"
        compare(
            backend, trials, measure, pairs, at_most(goal), in_turn=in_turn, ngrams=is_simulated
        )
    compare(backend, trials, "`json`, 40 at once", _pairs(through_json, 40), at_most(1.05))


def accuracy(backend: Backend, trials: Trials) -> None:
    if backend.name == "simulated":
        trials.skip("Right fields", "it needs a real model")
        return

    def read(job_of: Callable[[Document], Job]) -> list[str]:
        return [reply.text for reply in backend.run([*map(job_of, documents())]).replies]

    def right(replies: list[str]) -> list[int]:
        return [sum(map(Document.right_fields, documents(), replies))]

    stock, total = read(Document.job), sum(len(document.truth) for document in documents())
    sides: dict[str, Callable[[Document], Job]] = {
        "`json`": through_json,
        "`gen(Type)`": through_gen,
        "`gen(Type)` with quotes": partial(through_gen, quotes=True),
    }
    for title, ours in sides.items():
        replies = read(ours)
        note = f"{sum(map(str.__eq__, replies, stock))} of {len(stock)} replies are stock's"
        baseline = "structured outputs", right(stock)
        measure = f"Right fields of {total}, {title}"
        trials.add(measure, "fields", right(replies), baseline, "difference", at_least(0), note)


def new_schemas(backend: Backend, trials: Trials) -> None:
    pairs = _pairs(through_json, 16)
    if trials.schemas:
        jobs = (Job(PROMPT, 400, constraint={"json": schema}) for schema in trials.schemas)
        given = ((_with_json_controller(job), job) for job in jobs)
        if not (pairs := list(itertools.islice(filter(partial(_all_take, backend), given), 16))):
            raise BenchError("no schema of the file was taken by every side")
    measure = f"`json`, {len(pairs)} at once, each schema new to the server"
    compare(backend, trials, measure, pairs, None, renew=_as_new)


def sustained(backend: Backend, trials: Trials) -> None:
    clients, streams = 32, 16
    stream = Job(PROMPT, 50, stream=True)
    arms = [arms_of(backend, pair) for pair in _pairs(under_a_ban, clients)]
    written: dict[str, list[set[str]]] = {name: [] for name in arms[0]}

    def run(name: str) -> tuple[float, float]:
        """Requests, and tokens of the streams, in a second."""
        batches = backend.sustain([each[name] for each in arms] + [stream] * streams, _SUSTAINED_S)
        written[name] += ({reply.text for reply in batch.replies} for batch in batches[:clients])
        rates = [len(batch.replies) / batch.seconds for batch in batches]
        return sum(rates[:clients]), sum(rates[clients:]) * stream.max_tokens

    backend.run([job for each in arms[:WARM_UP_JOBS] for job in each.values()])
    rates = trials.interleave({name: partial(run, name) for name in written})
    best = max(backend.grammar_backends, key=lambda name: median(each[0] for each in rates[name]))
    rows = {
        f"JSON from {clients} clients in turn, under an idle ban": "requests/s",
        f"The {streams} plain streams beside them": "tokens/s",
    }
    for index, (measure, unit) in enumerate(rows.items()):
        ours, theirs = ([each[index] for each in rates[name]] for name in (OURS, best))
        replies = written[OURS], written[best]
        trials.add(measure, unit, ours, (best, theirs), goal=at_least(0.95), replies=replies)


def _pairs(ours: Callable[[Document], Job], count: int) -> list[Pair]:
    """Without the documents on which the small model loops until the limit."""
    ended = (document for document in documents() if document.reply.endswith("}"))
    chosen = itertools.islice(itertools.cycle(ended), count)
    return [(ours(document), document.job()) for document in chosen]


def _with_json_controller(job: Job) -> Job:
    assert job.constraint is not None
    arg = json.dumps({"schema": job.constraint["json"]})
    return replace(job, constraint=None, controller="json", controller_arg=arg, completion=True)


def _as_new(job: Job) -> Job:
    """vLLM keeps grammars by their text, and we keep them by salt."""
    salt = new_salt()
    constraint = job.constraint and {"json": {**job.constraint["json"], "description": salt}}
    return replace(job, salt=salt, constraint=constraint)


def _all_take(backend: Backend, pair: Pair) -> bool:
    try:
        backend.run(
            [_as_new(replace(job, max_tokens=1)) for job in arms_of(backend, pair).values()]
        )
    except (BenchError, TypeError):
        return False
    return True

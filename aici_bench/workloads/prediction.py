"""A file written again with OpenAI's `prediction`, against the same request without it."""

from dataclasses import replace
from functools import partial

from aici_bench import rewriting
from aici_bench.backend import Backend, Job
from aici_bench.extraction import documents
from aici_bench.measure import Trials, at_most
from aici_bench.workloads.latency import alone, report


def rewrite(backend: Backend, trials: Trials) -> None:
    is_simulated = backend.name == "simulated"
    stock = Job(rewriting.QUESTION, rewriting.MAX_TOKENS, chat=True)
    jobs = {"no prediction": stock}
    if is_simulated:
        jobs["n-gram speculation"] = replace(stock, ngrams=True)
    rivals = list(jobs)
    # This also puts the prompt in the cache. The prediction is then right but for three lines.
    truth, *_ = (alone(backend, job).text for job in jobs.values())
    lines = str(truth).split("\n")
    for quarter in 1, 2, 3:
        lines[len(lines) * quarter // 4] = "    pass  # not yet written"
    predictions = {
        "a `prediction` with three wrong lines": "\n".join(lines),
        "a useless `prediction`": " ".join(document.text for document in documents()),
    }
    jobs |= {title: replace(stock, prediction=text) for title, text in predictions.items()}
    runs = trials.interleave({name: partial(alone, backend, job) for name, job in jobs.items()})
    for title, goal in zip(predictions, (0.3, 1.05) if is_simulated else (0.5, 1.1), strict=True):
        for rival in rivals:
            sides = {"controller": runs[title], rival: runs[rival]}
            bound = at_most(goal) if rival == rivals[0] else None
            report(trials, f"A 60-line file, with {title}", sides, [rival], bound)

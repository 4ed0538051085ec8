r"""Self-consistency: write several replies, and give the one whose answer most of them reach.

    {"n": 8, "answer": "answer is (\\d+)", "min_confidence": 6}

As in DeepConf, the confidence at a token is minus the mean log probability of the 20 likeliest.
A trace's is the lowest mean over a window. One that sinks below `min_confidence` is dropped at
once, unless it is the last, and the others vote with their confidence.
"""

import itertools
from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici
from vllm_aici.generation.regexes import searcher

CHECK_EVERY = 8
MAX_ANSWER_CHARS = 500


class Arg(Struct, forbid_unknown_fields=True):
    n: Annotated[int, Meta(ge=1, description="How many traces to write")] = 8
    temperature: Annotated[float, Meta(gt=0, le=2, description="That of each trace")] = 0.8
    answer: Annotated[
        str, Meta(description="A regex; its last match, or that one's first group, is the answer")
    ] = r"(?s).+"
    min_confidence: Annotated[
        float | None, Meta(description="A trace whose confidence sinks below this is dropped")
    ] = None
    window: Annotated[int, Meta(ge=1, description="Tokens over which confidence is averaged")] = 64

    def __post_init__(self) -> None:
        aici.require_private()
        try:
            searcher(self.answer)
        except ValueError as error:
            raise ValueError(f"`answer` is not a regex: {error}") from None


def lowest_mean(steps: list[aici.Step], window: int) -> float:
    sums = [0, *itertools.accumulate(step.observed["confidence"] for step in steps)]
    window = min(window, len(steps))
    return min(b - a for a, b in zip(sums, sums[window:], strict=False)) / max(1, window)


def answer_in(text: str, pattern: str) -> str | None:
    matches = searcher(pattern).whole.finditer(text)
    found = [match[min(1, len(match.groups()))] for match in matches]
    return found[-1].strip()[-MAX_ANSWER_CHARS:] if found and found[-1] is not None else None


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.GetPrompt()
    aici.set_sampling(temperature=arg.temperature)
    likeliest = aici.logits(raw=True).log_softmax().topk(min(20, len(aici.TokenSet()))).values
    start = aici.Label()
    await aici.fork(arg.n)
    me, is_last = aici.self_seq_id(), False

    def drop_if_unsure() -> None:
        nonlocal is_last
        recent = start.steps_since()[-arg.window - CHECK_EVERY :]
        if is_last or len(recent) < arg.window:
            return
        if lowest_mean(recent, arg.window) < (arg.min_confidence or 0):
            aici.append_var("unsure", f"{me} ")
            is_last = (aici.get_var("unsure") or b"").split().index(b"%d" % me) == arg.n - 1
            if not is_last:
                aici.cancel()

    interval = CHECK_EVERY if arg.min_confidence else 1 << 30
    with aici.observe(confidence=-likeliest.mean()), aici.every(interval, drop_if_unsure):
        text = await aici.rest()

    confidence = lowest_mean(start.steps_since(), arg.window)
    traces = await aici.gather([answer_in(text, arg.answer), confidence])
    votes: Counter[str] = Counter()
    for answer, weight in traces.values():
        if answer is not None:
            votes[answer] += weight
    winner = max(votes, key=votes.__getitem__, default=None)
    if me != max(traces, key=lambda i: (traces[i][0] == winner, traces[i][1])):
        aici.cancel()
    if winner is None:
        aici.warn("no trace has a match of `answer`, so the reply is the most confident one")
    aici.set_result({"answer": winner, "votes": dict(votes), "dropped": arg.n - len(traces)})


aici.log_level = 0
aici.start(main())

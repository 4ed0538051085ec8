"""Turns a row of a `Batch`'s readouts back into values."""

import itertools
import math
from typing import NamedTuple

from vllm_aici.protocol import Sampling, Step

# Beyond this, dividing by a temperature could overflow.
MAX_LOGIT = 1e30


class Readout(NamedTuple):
    step: Step | None = None
    fault: str = ""  # why the token means nothing
    states: tuple[float, ...] = ()  # those that the token was drawn under
    next_states: tuple[float, ...] = ()


def decode(sampling: Sampling, token: int, row: list[float], vocab_size: int) -> Readout:
    values = iter(row)

    def take(count: int) -> tuple[float, ...]:
        return tuple(itertools.islice(values, count))

    def take_top(count: int) -> list[tuple[int, float]]:
        count = min(count, vocab_size)
        return list(zip(map(int, take(count)), take(count), strict=True))

    fault = ""
    if sampling.bias and not abs(next(values)) < MAX_LOGIT:
        fault = "the mask and the logit biases together allow no token"
    num_states = 0
    for program in sampling.programs:
        num_states += len(program.states)
        if not abs(peak := next(values)) < MAX_LOGIT and not fault:
            fault = f"{program.title} {_why_bad(peak)}"
    if not (num_states or sampling.track):
        return Readout(None, fault)

    states, step = take(num_states), None
    names = [name for program in sampling.programs for name in program.names]
    if sampling.track:
        log_kept = min(0.0, next(values))
        entropy = next(values) if sampling.entropy else None
        top = take_top(sampling.top)
        log_mask_mass = None if sampling.top_in_mask is None else next(values)
        top_in_mask = take_top(sampling.top_in_mask or 0)
        logprob = next(values)
        # A greedy draw is certain, so at temperature 0 this is 0 as well.
        drawn = next(values) if sampling.drawn_at else sampling.drawn_at
        observed = dict(zip(names, take(len(names)), strict=True))
        in_mask = log_mask_mass, top_in_mask
        step = Step(token, logprob, log_kept, entropy, top, observed, *in_mask, drawn)
    next_states = tuple(row[len(row) - num_states :])
    if not fault and any(map(math.isnan, next_states)):
        owners = [program for program in sampling.programs for _ in program.states]
        culprit = next(p for p, x in zip(owners, next_states, strict=True) if math.isnan(x))
        fault = f"{culprit.title} made a state NaN"
    return Readout(step, fault, states, next_states)


def _why_bad(peak: float) -> str:
    if math.isnan(peak):
        return "gave NaN"
    if peak == -math.inf:
        return "left no token to sample"
    return f"gave a largest logit of {peak:g}, and the limit is ±{MAX_LOGIT:g}"

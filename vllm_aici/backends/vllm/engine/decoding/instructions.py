"""The engine's side of the sampler hook: it sends instructions, and reads what comes back.

A segment outlives a change of bias, temperature, readouts or logit programs, since the hook gets
those step by step. Each draw is labelled with the sampling that was sent for it.
"""

import random
from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.worker.messages import Instruction, ReadoutKey
from vllm_aici.core.sampling import resolve
from vllm_aici.core.sequence import NOTHING_READ, Draw
from vllm_aici.core.states import values_for
from vllm_aici.logits.readouts import Readout, decode
from vllm_aici.protocol import Sampling

Rows = list[list[float]]  # readouts, for each token of a step


class Conditions(NamedTuple):
    """What a step's tokens were drawn under, and what the hook read off for them."""

    masks: list[bytes | None]  # of the first token, and of the one after each draft
    sampling: Sampling
    rows: Rows | None = None
    drafts: tuple[int, ...] = ()  # of the next step

    def draws(self, tokens: list[int], vocab_size: int) -> list[Draw]:
        masks, sampling, rows, _ = self
        readouts: Iterable[Readout] = repeat(NOTHING_READ)
        if rows is not None:
            pairs = zip(tokens, rows, strict=False)
            readouts = (decode(sampling, token, row, vocab_size) for token, row in pairs)
        drawn = enumerate(zip(tokens, masks, readouts, strict=False), 1)
        return [
            Draw(token, mask, sampling, readout, drafted=count < len(tokens))
            for count, (token, mask, readout) in drawn
        ]


def keep_up(state: SequenceState) -> None:
    """Give the sequence's segment its latest sampling, or outdate one that cannot take it."""
    segment, sampling = state.segment, state.sequence.sampling
    if segment is None or segment.sampling is sampling:
        return
    made, wanted = segment.options, resolve(sampling, state.run.request)
    # The hook can make any request greedy, but cannot make a greedy one sample.
    can_draw = not wanted.temperature or (
        made["temperature"]
        and all(made[name] == getattr(wanted, name) for name in ("top_p", "top_k", "min_p"))
    )
    if can_draw and sampling.followers == segment.sampling.followers:
        segment.sampling = sampling
    else:
        state.outdate()


def instruct(state: SequenceState, segment: Segment) -> Instruction | None:
    """Return the segment's instruction if the hook lacks it. Sets `segment.instructed`."""
    sampling = segment.sampling
    if segment.sent is sampling:
        return None
    segment.sent = sampling
    sharpness = 1.0
    if made := segment.options["temperature"]:
        wanted = resolve(sampling, state.run.request).temperature
        sharpness = wanted and made / wanted
    segment.instructed = (
        bool(sampling.track or sampling.bias or sampling.programs) or sharpness != 1
    )
    if not segment.instructed:
        return None
    seed = state.sequence.seed
    return Instruction(
        sampling,
        random.getrandbits(63) if seed is None else seed % (1 << 63),
        sharpness,
        values_for(sampling, state.sequence.states),
        tuple(follower.request_id for follower in state.followers),
    )


def rows_by_request(tensors: dict[Any, Any]) -> dict[str, Rows]:
    found = {}
    for key, tensor in tensors.items():
        if isinstance(key, ReadoutKey):
            rows, start = tensor.tolist(), 0
            for request_id, count in zip(key.request_ids, key.num_rows, strict=True):
                found[request_id] = rows[start : start + count]
                start += count
    return found

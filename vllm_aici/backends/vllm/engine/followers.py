"""Keeps a follower in step with its leader.

The two are made together, and the sampler hook gives the follower each token of the leader's. So
they agree for as long as they sample in the same steps. After a step that one of them missed, both
start again from their pins.
"""

from collections.abc import Collection, Mapping

from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState

# With the engine to themselves and no headway, they will never fit.
MAX_FUTILE_TRIES = 32
CANNOT_FIT = (
    "a sequence and its followers never fit in one step: they need a place each in "
    "--max-num-seqs, room in the KV cache, and either prefix caching or room for their "
    "whole prompts in --max-num-batched-tokens"
)


def start(state: SequenceState, segments: SegmentManager) -> None:
    """Follow a leader that has just been submitted."""
    pins, state.follower_pins = state.follower_pins, []
    for context in state.sequence.follower_contexts():
        follower = segments.factory.prefill(state.carrier, context, pins.pop(0) if pins else None)
        state.followers.append(follower)
        segments.submit(state, follower)
    for pin in pins:
        segments.pins.release(pin)


def out_of_step(
    states: Mapping[str, SequenceState], scheduled: Collection[str]
) -> list[SequenceState]:
    """`states` has the segments that sample in a step, and `scheduled` all that take part."""
    leaders = {state: None for state in states.values() if state.followers and state.current}
    missed = []
    for state in leaders:
        group = _group(state)
        sampling = all(s.request_id in states and not s.num_preemptions for s in group)
        if sampling and len(set(map(_num_sampled, group))) == 1:
            state.futile_tries = state.headway = 0
        else:
            missed.append(state)
    if missed and {s.request_id for state in missed for s in _group(state)}.issuperset(scheduled):
        for state in missed:
            headway = sum(segment.num_computed_tokens for segment in _group(state))
            state.futile_tries = 0 if headway > state.headway else state.futile_tries + 1
            state.headway = max(state.headway, headway)
    return missed


def _group(state: SequenceState) -> list[Segment]:
    assert state.segment is not None
    return [state.segment, *state.followers]


def _num_sampled(segment: Segment) -> int:
    return segment.num_tokens + segment.num_output_placeholder_steps - segment.num_given

"""Keeps a follower in step with its leader.

The two are made together, and the sampler hook gives the follower each token of the leader's. So
they agree for as long as they sample in the same steps. After a step that one of them missed, both
start again from their pins. Only one such group tries at a time, or in a full batch each could
forever take the place that another lacks.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.host.backend import Failure, Output

# With the engine to themselves and no headway, they will never fit.
MAX_FUTILE_TRIES = 32
CANNOT_FIT = (
    "a sequence and its followers never fit in one step: they need a place each in "
    "--max-num-seqs, room in the KV cache, and either prefix caching or room for their "
    "whole prompts in --max-num-batched-tokens"
)

Miss = tuple[SequenceState, Segment]  # and the leader's segment at the time


@dataclass
class _Tries:
    headway: int = 0  # the most that the group had computed at a miss
    futile: int = 0


class Followers:
    def __init__(self, segments: SegmentManager, deliver: Callable[[Output], None]) -> None:
        self._segments = segments
        self._deliver = deliver
        self._behind: dict[SequenceState, _Tries] = {}  # in the order of their first miss

    def must_wait(self, state: SequenceState) -> bool:
        if not state.sequence.sampling.followers:
            self._behind.pop(state, None)
        if state not in self._behind:
            return False
        return state is not next(s for s in self._behind if isinstance(s.sequence.call, p.Sample))

    def start(self, state: SequenceState) -> None:
        """Follow a leader that has just been submitted."""
        pins, state.follower_pins = state.follower_pins, []
        for context in state.sequence.follower_contexts():
            pin = pins.pop(0) if pins else None
            state.followers.append(self._segments.factory.follower(state.carrier, context, pin))
            self._segments.submit(state, state.followers[-1])
        for pin in pins:
            self._segments.pins.release(pin)

    def misses(self, states: Mapping[str, SequenceState], scheduled: Collection[str]) -> list[Miss]:
        """`states` has the segments that sample in a step, and `scheduled` all that take part."""
        leaders = (state for state in states.values() if state.followers and state.current)
        groups = {s: [s.segment, *s.followers] for s in leaders if s.segment}
        missed = {}
        for state, group in groups.items():
            if _in_step(group, states):
                self._behind.pop(state, None)
            else:
                missed[state] = group
        alone = missed and {s.request_id for g in missed.values() for s in g}.issuperset(scheduled)
        for state, group in missed.items():
            tries = self._behind.setdefault(state, _Tries())
            if (headway := sum(segment.num_computed_tokens for segment in group)) > tries.headway:
                tries.headway, tries.futile = headway, 0
            elif alone:
                tries.futile += 1
        return [(state, group[0]) for state, group in missed.items()]

    def on_step_end(self, misses: list[Miss]) -> None:
        """The draws of earlier steps stand, so a group ends only now."""
        for state, segment in misses:
            if state.segment is segment:
                state.outdate()
            if state in self._behind and self._behind[state].futile > MAX_FUTILE_TRIES:
                self._deliver(Output(state.run, state.sequence, Failure(CANNOT_FIT)))

    def close(self, state: SequenceState) -> None:
        self._behind.pop(state, None)
        for pin in state.follower_pins:
            self._segments.pins.release(pin)


def _in_step(group: list[Segment], sampling: Collection[str]) -> bool:
    counts = {s.num_tokens + s.num_output_placeholder_steps - s.num_given for s in group}
    return len(counts) == 1 and all(
        s.request_id in sampling and not s.num_preemptions for s in group
    )

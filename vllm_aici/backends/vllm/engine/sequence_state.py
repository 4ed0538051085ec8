"""One sequence as the engine sees it: its segment or its pin, and what it waits for."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from vllm.v1.request import Request

from vllm_aici.backends.vllm.engine.pins import Pin
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.timing import Backoff
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Sequence


@dataclass(eq=False)
class Probe:
    """A `Score` or `TopLogprobs` under way."""

    scores: list[float]
    todo: deque[int]
    jobs: dict[Segment, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class SequenceState:
    run: Run
    sequence: Sequence
    carrier: Request
    backoff: Backoff = field(default_factory=Backoff)
    segment: Segment | None = None
    edits: int = 0  # the sequence's, when `segment` was made
    pin: Pin | None = None  # only while there is no segment
    prefills: "deque[SharedPrefill]" = field(default_factory=deque)
    probe: Probe | None = None
    started: bool = False
    edit_likely: bool = False  # of the answer that is due
    awaited: bool = False  # the batch has yet to wait for that answer
    postponed: bool = False  # its latest token is delivered once the next pass has begun

    @property
    def thinking(self) -> bool:
        return self.sequence.call is None and self.sequence.finish_reason is None

    @property
    def current(self) -> bool:
        return self.segment is not None and self.edits == self.sequence.edits


@dataclass(eq=False)
class SharedPrefill:
    """Holds sequences back until the context that they share is computed, once for all of them."""

    context: "array[int]"
    states: list[SequenceState]  # the first has the best KV so far
    spare_pass: bool = False  # the states cannot start within a step in any case
    segment: Segment | None = None

    @property
    def wanted(self) -> bool:
        return any(state.sequence.finish_reason is None for state in self.states)

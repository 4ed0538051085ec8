"""A lane is one sequence as the engine sees it: its segment or its pin, and what it waits for."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from vllm.v1.request import Request

from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Sequence
from vllm_aici.engine.pace import Pace
from vllm_aici.engine.pins import Pin
from vllm_aici.engine.segments import Segment


@dataclass(eq=False)
class Probe:
    """A `Score` or `TopLogprobs` under way."""

    scores: list[float]
    todo: deque[int]
    jobs: dict[Segment, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Lane:
    run: Run
    sequence: Sequence
    carrier: Request
    pace: Pace = field(default_factory=Pace)
    segment: Segment | None = None
    edits: int = 0  # the sequence's, when `segment` was made
    pin: Pin | None = None  # only while there is no segment
    gates: "deque[Gate]" = field(default_factory=deque)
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
class Gate:
    """Holds lanes back until the context that they share is computed, once for all of them."""

    context: "array[int]"
    lanes: list[Lane]  # the first has the best KV so far
    spare_pass: bool = False  # the lanes cannot start within a step in any case
    segment: Segment | None = None

    @property
    def wanted(self) -> bool:
        return any(lane.sequence.finish_reason is None for lane in self.lanes)

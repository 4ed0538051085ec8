"""One sequence as the engine sees it: its segment or its pin, and what it waits for."""

import math
from array import array
from collections import deque
from dataclasses import dataclass, field

from vllm.v1.request import Request

from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.decision import Action, Phase, Progress
from vllm_aici.backends.vllm.engine.pins import Pin
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.timing import Backoff
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.logits.analysis import takes_drafts

# How many steps a leased sequence may take beyond a lease's end before its controller has answered.
MAX_AHEAD = 4
# A mask that has come again this often is likely to stay.
REPEATS_FOR_DRAFTS = 2


@dataclass(eq=False)
class Probe:
    """A `Score` or `TopLogprobs` under way."""

    scores: list[float]
    todo: deque[int]
    jobs: dict[Segment, int] = field(default_factory=dict)


@dataclass(eq=False)
class BeamStep:
    """A step of `Beams` under way. Beams are known by their place in the search."""

    todo: deque[tuple[int, Pin | None]]
    jobs: dict[str, tuple[int, Segment]] = field(default_factory=dict)
    draws: dict[int, Draw] = field(default_factory=dict)
    pins: dict[int, Pin | None] = field(default_factory=dict)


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
    beams: BeamStep | None = None
    followers: list[Segment] = field(default_factory=list)  # they begin and end with `segment`
    follower_pins: list[Pin | None] = field(default_factory=list)
    started: bool = False
    steps_gained: int = 0  # by its drafts, less those that it has sat out for others
    last_turn: int = 0
    wrong_foresights: int = 0  # less the right ones
    awaited: bool = False  # the batch has yet to wait for the answer that is due
    is_new_fork: bool = False  # nor has it waited for it to catch up with its siblings
    between_calls: Phase = Phase.ANSWERING  # what `core` cannot tell: POSTPONED or EDITING
    action: Action = Action.HOLD  # for the coming step

    @property
    def phase(self) -> Phase:
        call = self.sequence.call
        if self.prefills:
            return Phase.SHARING
        if self.sequence.finish_reason is not None:
            return Phase.FINISHED
        if call is None or self.between_calls is Phase.POSTPONED:
            return self.between_calls
        if isinstance(call, p.Sample):
            return Phase.SAMPLING_BEFORE_EDIT if call.edit_likely else Phase.SAMPLING
        is_probe = isinstance(call, p.Score | p.TopLogprobs | p.Beams)
        return Phase.PROBING if is_probe else Phase.RESTING

    @property
    def progress(self) -> Progress | None:
        sequence, segment, call = self.sequence, self.segment, self.sequence.call
        if segment is None or self.edits != sequence.edits:
            return None
        if isinstance(call, p.Sample) and call.lease and call.lease.drafts is None:
            wanted = call.lease.max_tokens - len(sequence.drawn)
        elif isinstance(call, p.Sample):
            wanted = 1  # one step takes all drafts
        else:
            steps_ahead = math.ceil(len(sequence.ahead) / (1 + len(segment.spec_token_ids)))
            wanted = (1 if sequence.steered else MAX_AHEAD) - steps_ahead
        room = sequence.pad + self.run.limit(sequence) - segment.num_tokens
        in_flight = segment.num_output_placeholder_steps
        return Progress(room - in_flight, wanted - in_flight)

    @property
    def takes_drafts(self) -> bool:
        """They pay where each gets its own mask, or where one mask lasts."""
        sequence = self.sequence
        lasts = sequence.mask_repeats >= REPEATS_FOR_DRAFTS and not self.backoff.slow
        pays = sequence.reads_drafts or sequence.leased or lasts
        return pays and takes_drafts(sequence.sampling)

    def masks_for(self, segment: Segment, count: int) -> list[bytes | None]:
        """For a step's `count` rows. The last that is known is the guess for the rest."""
        if segment is not self.segment:
            return [segment.mask] * count
        if not self.sequence.path:
            return [self.sequence.mask] * count
        masks = [self.sequence.mask, *(draft.mask for draft in self.sequence.path)]
        return masks[:count] + masks[-1:] * (count - len(masks))

    @property
    def is_behind(self) -> bool:
        """Whether draws wait for a leased controller that is worth waiting for."""
        return self.sequence.leased and bool(self.sequence.ahead) and not self.backoff.slow

    @property
    def edits_next(self) -> bool:
        """Whether its controller expects to edit after the next token."""
        call = self.sequence.call
        return type(call) is p.Sample and call.edit_likely and call.lease is None

    @property
    def current(self) -> bool:
        return self.segment is not None and self.edits == self.sequence.edits

    @property
    def is_foreseeing(self) -> bool:
        """Whether its segment has gone on with text that its controller has yet to force."""
        return self.segment is not None and self.segment.has_foreseen

    def outdate(self) -> None:
        """Drop whatever the segment draws from now on, until it is extended or replaced."""
        self.edits = -1


@dataclass(eq=False)
class SharedPrefill:
    """Holds sequences back until the context that they share is computed, once for all of them."""

    context: "array[int]"
    states: list[SequenceState]  # the first has the best KV so far
    spare_pass: bool = False  # the sequences cannot start within a step in any case
    segment: Segment | None = None

    @property
    def wanted(self) -> bool:
        return any(state.sequence.finish_reason is None for state in self.states)

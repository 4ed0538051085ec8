"""Bounds the memory and the time that logit programs, readouts and drafts take in one step.

Sequences beyond the budget sit the step out, and those that have waited longest go first.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from vllm.v1.request import RequestStatus

from vllm_aici.backends.vllm.engine.decision import Phase
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.core.context import Context
from vllm_aici.logits.analysis import row_cost, takes_drafts
from vllm_aici.logits.batch import reads_raw
from vllm_aici.protocol import Sampling

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# Each formula costs the host a call for each operation, however few rows it has.
MAX_OPERATIONS = 2048
# For each token of the vocabulary, what a draft's row takes: logits, their mask and their copies.
_DRAFT_ROW_BYTES = 16
_NO_ROWS = Phase.RESTING, Phase.FINISHED, Phase.SHARING


class _Cost(NamedTuple):
    sampling: Sampling
    fixed_bytes: int
    bytes_per_token: int
    shape: int
    operations: int


class Budget:
    def __init__(self, scheduler: "Scheduler", context: Context) -> None:
        self._scheduler = scheduler
        self._context = context
        self._costs: dict[SequenceState, _Cost] = {}  # in the order of their turns
        self._sizes: dict[SequenceState, int] = {}  # the bytes of each one's row in the coming step
        self._room = 0  # what they leave

    def over(self, states: Iterable[SequenceState]) -> set[SequenceState]:
        """The sequences that have to wait."""
        due = {
            state: self._cost(state)
            for state in states
            if ((sampling := _sampling_of(state)).track or sampling.programs)
            and state.phase not in _NO_ROWS
        }
        self._costs = {s: due[s] for s in (*self._costs, *due) if s in due}
        room = self._room = self._context.config.logits_memory_bytes
        self._sizes = {}
        if not due:
            return set()
        shapes: dict[int, int] = {}
        served: list[SequenceState] = []
        waiting = set()
        # Rows of one shape are padded to the longest context among them.
        longest = max(len(state.sequence.context) for state in due)
        # A segment in vLLM's queue cannot be held back.
        for state in sorted(self._costs, key=_can_wait):
            cost = due[state]
            size = cost.fixed_bytes + cost.bytes_per_token * longest
            if search := state.run.searches.get(state.sequence):
                size *= len(search.live)
            too_many = cost.shape not in shapes and sum(shapes.values()) >= MAX_OPERATIONS
            if served and (size > room or too_many) and _can_wait(state):
                waiting.add(state)
            else:
                room -= size
                shapes[cost.shape] = cost.operations
                served.append(state)
                self._sizes[state] = size
        for state in served if waiting else ():
            self._costs[state] = self._costs.pop(state)
        self._room = max(0, room)
        return waiting

    def take_rows(self, state: SequenceState, wanted: int, spare: int) -> int:
        """How many more rows the sequence may have in the coming step, for a draft.

        vLLM has left memory for `spare` more rows of logits itself.
        """
        size = self._sizes.get(state, 0)
        beyond = _DRAFT_ROW_BYTES * self._context.vocabulary.size
        for count in range(wanted, 0, -1):
            if (needed := count * size + max(0, count - spare) * beyond) <= self._room:
                self._room -= needed
                return count
        return 0

    def _cost(self, state: SequenceState) -> _Cost:
        sampling = _sampling_of(state)
        if (known := self._costs.get(state)) and known.sampling is sampling:
            return known
        rows = 1 + self._scheduler.num_spec_tokens * takes_drafts(sampling)
        fixed, per_token = row_cost(sampling, state.run.context.vocabulary.size)
        if reads_raw(sampling):  # the worker keeps a copy of its logits, and of its followers'
            fixed += 4 * state.run.context.vocabulary.size * (1 + len(sampling.followers))
        formulas = tuple(program.formula for program in sampling.programs)
        operations = 16 + sum(len(formula.nodes) for formula in formulas)
        shape = hash((formulas, sampling.top))
        return _Cost(sampling, rows * fixed, rows * per_token, shape, operations)


def _sampling_of(state: SequenceState) -> Sampling:
    return state.run.searches.get(state.sequence, state.sequence).sampling


def _can_wait(state: SequenceState) -> bool:
    if state.beams:
        return not state.beams.jobs
    return state.segment is None or state.segment.status == RequestStatus.RUNNING

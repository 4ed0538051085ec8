"""Puts controllers' drafts into vLLM's steps, on a server with no speculation of its own.

The scheduler treats a draft as it treats a drafter's tokens: it finds room for them, and keeps them
out of the prefix cache. They reach the worker by another road, since a runner that was not started
for speculation would fail on them, and we take the rejected positions back ourselves.

A segment sits out every step until its draft has been checked. So the scheduler and the runner
always know its exact length, which some attention back ends rely on without speculation.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from vllm_aici.backends.vllm.engine.decision import Action
from vllm_aici.backends.vllm.engine.decoding.budget import Budget
from vllm_aici.backends.vllm.engine.pins import POSITIONAL
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.engine.timing import (
    ANSWER_S,
    GAIN_FOR_A_STEP,
    GAIN_FOR_A_WAIT,
    StepClock,
)
from vllm_aici.backends.vllm.engine.turns import Turns
from vllm_aici.backends.vllm.worker.messages import drafts_of, set_drafts
from vllm_aici.core.context import Context
from vllm_aici.core.drafts.price import Price
from vllm_aici.core.run import drafting
from vllm_aici.core.sequence import Sequence
from vllm_aici.protocol import Sample

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class Drafts:
    def __init__(self, scheduler: "Scheduler", context: Context) -> None:
        self._scheduler = scheduler
        self._context = context
        self.enabled = not context.config.no_guessing and _can_check_drafts(scheduler)
        #: Whether the next step waits for the outcome of this one's drafts, and for the answers.
        self.are_awaited = False
        self.turns = Turns()
        self._offered: list[Segment] = []

    def begin_step(
        self, sequences: Collection[Sequence], has_plain: bool, clock: StepClock
    ) -> None:
        """Set the price of drafts, and whether their sequences take turns."""
        if not self.enabled:
            return
        self._withdraw()
        batch = max(1, sum(self._scheduler.get_request_counts()))
        num_drafting = sum(not sequence.drafter.is_idle for sequence in sequences)
        is_brief = num_drafting * ANSWER_S < clock.step_s / 2
        is_synchronous = self._scheduler.vllm_config.max_concurrent_batches == 1
        self.are_awaited = is_synchronous or (is_brief and 2 * num_drafting > batch)
        pass_cost = clock.pass_cost.positions
        crowd = 0 if is_synchronous or is_brief else num_drafting
        # One that has yet to ask for a token may be about to draft.
        others = (s.drafter.is_idle and type(s.call) is Sample for s in sequences)
        has_others = crowd > 0 and (has_plain or any(others))
        self.turns.begin_step(crowd, has_others, pass_cost + batch)
        costs_a_step = not (self.are_awaited or self.turns.are_taken)
        price = Price.of(batch, pass_cost, GAIN_FOR_A_STEP if costs_a_step else GAIN_FOR_A_WAIT)
        self._context.price = price.rationed() if self.turns.are_rationed else price

    def offer(self, states: Collection[SequenceState], budget: Budget, spare_tokens: int) -> None:
        """Put a draft behind the token that each running segment is about to compute.

        A segment whose turn it is not is held instead.
        """
        if not self.enabled:
            return
        scheduler, least = self._scheduler, self._context.price.least_gain
        held = sum(state.action is Action.HOLD and state.current for state in states)
        most_rows = scheduler.scheduler_config.max_num_seqs
        spare_rows = max(0, most_rows - sum(scheduler.get_request_counts()) + held)
        for state in self.turns.in_order(states):
            if state.action is not Action.RUN or state.sequence.drafter.is_idle:
                continue
            if not ((segment := state.segment) and state.current and _is_decoding(segment)):
                continue
            if self.turns.must_pass(state):
                state.action = Action.HOLD
                continue
            draft = drafting.draft_for(state.run, state.sequence, segment.num_output_placeholders)
            count = budget.take_rows(state, min(len(draft), spare_tokens), spare_rows)
            if count >= least:
                segment.spec_token_ids = draft[:count]
                spare_tokens, spare_rows = spare_tokens - count, max(0, spare_rows - count)
                self._offered.append(segment)
            self.turns.take(state, 1 + len(segment.spec_token_ids))
        self.turns.end_step(states)

    def on_scheduled(self, output: SchedulerOutput) -> None:
        self._withdraw()
        if self.enabled and (drafts := output.scheduled_spec_decode_tokens):
            output.scheduled_spec_decode_tokens = {}
            set_drafts(output, drafts)
            for request_id, draft in drafts.items():
                self._scheduler.requests[request_id].draft = draft

    def take_back(
        self, step: SchedulerOutput, output: ModelRunnerOutput, by_segment: dict[str, SequenceState]
    ) -> None:
        """Before vLLM reads a step's tokens: forget the positions of rejected drafts."""
        if not (drafts := drafts_of(step)):
            return
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            segment = self._scheduler.requests.get(request_id)
            if request_id in drafts and segment is not None:
                segment.draft = []
                if state := by_segment.get(request_id):
                    state.steps_gained += len(tokens) - 1
                    drafting.count(
                        state.run, state.sequence, len(drafts[request_id]), len(tokens) - 1
                    )
                # A segment that was preempted meanwhile has lost all of its positions.
                if not segment.num_stale_output_tokens:
                    rejected = len(drafts[request_id]) + 1 - len(tokens)
                    segment.num_computed_tokens -= rejected
                    if segment.num_output_placeholders:
                        segment.num_output_placeholders -= rejected

    def _withdraw(self) -> None:
        """A draft holds for one step. The segment may have other tokens by the next."""
        while self._offered:
            self._offered.pop().spec_token_ids = []


def _is_decoding(segment: Segment) -> bool:
    """Whether the runner holds its last token, which is all that it has left to compute."""
    is_fed = segment.is_prefill_chunk or segment.needs_reload or segment.foreseen
    is_exact = not (segment.draft or segment.num_stale_output_tokens)
    return segment.status == RequestStatus.RUNNING and is_exact and not is_fed


def _can_check_drafts(scheduler: "Scheduler") -> bool:
    config, groups = scheduler.vllm_config, scheduler.kv_cache_manager.coordinator
    return not (
        scheduler.num_spec_tokens  # the server's own drafter has the rows; see `proposals`
        # Recurrent state cannot be cut back to a rejected token.
        or {type(group) for group in groups.single_type_managers} - POSITIONAL
        # The stages of a pipeline tell each other one token for a request.
        or config.parallel_config.pipeline_parallel_size > 1
        # These count on one row of logits for a request.
        or config.cache_config.kv_sharing_fast_prefill
        or config.model_config.enable_trace_replay
        or config.watermark_config
    )

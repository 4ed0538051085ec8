"""Keeps vLLM's requests in step with the sequences of `core`.

Before every `schedule`, `reconcile` carries out what `decide` says of each sequence. Splices,
forks, changes of sampling and wrong guesses are all one case: the segment's `edits` is out of date.
It is then extended if it can be, and otherwise replaced.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request

from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.decision import Action, Phase, Progress, decide
from vllm_aici.backends.vllm.engine.decoding.beams import Beams
from vllm_aici.backends.vllm.engine.decoding.budget import Budget
from vllm_aici.backends.vllm.engine.decoding.followers import Followers
from vllm_aici.backends.vllm.engine.decoding.instructions import Conditions, keep_up
from vllm_aici.backends.vllm.engine.decoding.probes import Probes
from vllm_aici.backends.vllm.engine.drafts import Drafts
from vllm_aici.backends.vllm.engine.extensions import Extensions
from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.engine.shared_prefills import SharedPrefills
from vllm_aici.backends.vllm.engine.timing import FORK_S, StepClock
from vllm_aici.backends.vllm.support import why_no_scores
from vllm_aici.core.context import Context
from vllm_aici.core.sequence import Sequence
from vllm_aici.host.backend import Birth, Output

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class SequenceManager:
    def __init__(
        self, scheduler: "Scheduler", context: Context, deliver: Callable[[Output], None]
    ) -> None:
        self._may_guess = not context.config.no_guessing
        self._scheduler = scheduler
        self._deliver = deliver
        self._budget = Budget(scheduler, context)
        self._segments = segments = SegmentManager(scheduler)
        self.followers = Followers(segments, deliver)
        self.extensions = Extensions(scheduler)
        self.drafts = Drafts(scheduler, context)
        self._beams = Beams(segments, deliver)
        self.pins = segments.pins
        self.factory = segments.factory
        self.by_segment = segments.by_segment
        self.flush = segments.flush
        self.by_sequence: dict[Sequence, SequenceState] = {}
        self.prefills = SharedPrefills(segments, scheduler.max_model_len)
        cannot_score = why_no_scores(scheduler.vllm_config)
        self._probes = Probes(segments, self.prefills, deliver, cannot_score)

    def add(self, birth: Birth, carrier: Request, step_s: float) -> None:
        states = [SequenceState(birth.run, child, carrier) for child in birth.children]
        self.by_sequence.update((state.sequence, state) for state in states)
        if birth.parent is not None:
            parent = self.by_sequence[birth.parent]
            for state in states:
                state.backoff, state.started = copy.copy(parent.backoff), parent.started
                state.awaited = parent.awaited
                state.between_calls = Phase.EDITING if parent.awaited else Phase.ANSWERING
            for state in parent, *states:
                state.is_new_fork = True
            self.prefills.add(birth.context, [parent, *states], len(states) * FORK_S >= step_s)

    @property
    def has_plain_requests(self) -> bool:
        return len(self._scheduler.requests) > len(self.by_segment)

    def reconcile(self, careful: bool, clock: StepClock) -> bool:
        """Set every sequence up for the coming step. Return whether any may run."""
        self.drafts.begin_step(self.by_sequence, self.has_plain_requests, clock)
        self._advance_prefills(launch=True)
        self.extensions.begin_step()
        running, waiting = self._scheduler.get_request_counts()
        crowded = waiting > 0 and running >= self._scheduler.max_num_active_reqs
        over_budget = self._budget.over(self.by_sequence.values())
        for state in list(self.by_sequence.values()):
            if state in over_budget:
                state.action = Action.HOLD
            else:
                self._advance(state, careful, crowded)
        self.flush()
        self.drafts.offer(self.by_sequence.values(), self._budget, self.extensions.room)
        return self._hold()

    def release_finished(self) -> None:
        self._advance_prefills(launch=False)
        for state in list(self.by_sequence.values()):
            if state.sequence.finish_reason and not state.prefills:
                self._close(state)
        self.flush()

    def _advance_prefills(self, launch: bool) -> None:
        for prefill in self.prefills.pending[:]:
            if prefill.states[0].prefills[0] is prefill and (launch or not prefill.wanted):
                self.prefills.advance(prefill)

    def _hold(self) -> bool:
        """Keep segments with nothing to do out of the next step. Return whether any may run."""
        any_runs = False
        for request_id, state in self.by_segment.items():
            if (segment := self._scheduler.requests.get(request_id)) is None:
                continue  # a shared prefill's, which vLLM stopped at the end of the context
            if segment is state.segment or segment in state.followers:
                runs = state.action is Action.RUN
            else:
                runs = segment.num_computed_tokens < segment.num_given
            if runs:
                any_runs = True
            else:
                # `schedule` begins by counting its step, so this skips exactly the next one.
                # A pipeline may already have put it off for longer.
                step = max(segment.next_decode_eligible_step, self._scheduler.current_step + 2)
                segment.next_decode_eligible_step = step
            if segment.spec_token_ids and not state.takes_drafts:
                segment.spec_token_ids = []
        return any_runs

    def postpone(self, state: SequenceState, output: EngineCoreOutput) -> bool:
        """Mark a sequence that takes the next step whatever its controller makes of this output."""
        sequence, segment, sample = state.sequence, state.segment, state.sequence.call
        may = (
            type(sample) is p.Sample
            and self._may_guess
            and sequence.drafter.is_idle
            and not (sample.lease or sample.splices or sample.edit_likely or state.backoff.slow)
            and segment is not None
            and state.edits == sequence.edits
            and segment.request_id == output.request_id
            and len(sequence) + 1 < state.run.limit(sequence)
        )
        if may:
            state.between_calls = Phase.POSTPONED
        return may

    def on_output(self, state: SequenceState, output: EngineCoreOutput, under: Conditions) -> None:
        if state.between_calls is Phase.POSTPONED:
            state.between_calls = Phase.ANSWERING
        if state.segment is not None and state.segment.request_id == output.request_id:
            if state.current:
                self._on_draws(state, output, under)
            if state.segment.foreseen:
                self.extensions.on_draw(state, state.segment)
            if output.finished:  # at the end of the context
                self._segments.retire(state)
        elif state.beams and output.request_id in state.beams.jobs:
            self._beams.on_output(state, state.beams, output, under)
        elif state.probe:
            self._probes.on_output(state, state.probe, output, under)

    def _on_draws(self, state: SequenceState, output: EngineCoreOutput, under: Conditions) -> None:
        sample = state.sequence.call
        draws = under.draws(output.new_token_ids, state.run.context.vocabulary.size)
        if len(draws) < len(output.new_token_ids):
            state.outdate()  # vLLM accepted a draft that the sampler hook did not treat
        self._deliver(Output(state.run, state.sequence, draws, under.drafts))
        if isinstance(sample, p.Sample) and state.sequence.owes_answer:
            state.awaited = True
            is_unsure_draft = state.sequence.guess and not state.sequence.heeds_guesses
            is_worth_a_wait = sample.edit_likely or is_unsure_draft
            state.between_calls = Phase.EDITING if is_worth_a_wait else Phase.ANSWERING
            state.backoff.on_question()

    def _advance(self, state: SequenceState, careful: bool, crowded: bool) -> None:
        keep_up(state)
        progress = state.progress
        if progress is None and state.sequence.owes_answer and self._may_go_on(state):
            progress = Progress(room=0, wanted=0)
        state.action = decide(state.phase, progress, state.backoff.slow, careful, crowded)
        match state.action:
            case Action.RUN | Action.HOLD if self._must_sit_out(state):
                state.action = Action.HOLD
            case Action.RUN | Action.HOLD if self.extensions.foresee(state):
                state.action = Action.RUN
            case Action.RESTART if self.extensions.extend(state):
                self._advance(state, careful, crowded)
            case Action.RESTART if self.followers.must_wait(state):
                self._segments.retire(state)
            case Action.RESTART:
                self._restart(state)
                self._advance(state, careful, crowded)
            case Action.RETIRE:
                self._segments.retire(state)
            case Action.PROBE:
                self._segments.retire(state)
                if search := state.run.searches.get(state.sequence):
                    self._beams.advance(state, search)
                else:
                    self._probes.advance(state)
            case Action.CLOSE:
                self._close(state)

    def _must_sit_out(self, state: SequenceState) -> bool:
        """Whether its segment may take no step before its last one's outcome is known."""
        if (segment := state.segment) is None:
            return False
        if segment.draft:
            return True
        if self._may_guess and not (state.sequence.steered and self.drafts.turns.can_wait(state)):
            return False
        return state.sequence.owes_answer or segment.num_output_placeholders > 0

    def _may_go_on(self, state: SequenceState) -> bool:
        """Whether an outdated segment is worth keeping until its controller has answered."""
        return state.is_foreseeing or self.extensions.may_extend(state)

    def _restart(self, state: SequenceState) -> None:
        assert not state.sequence.ahead
        self._segments.retire(state)
        segment = self._segments.factory.sampling(
            state.carrier, state.run.request, state.sequence, state.pin
        )
        state.segment, state.edits, state.pin = segment, state.sequence.edits, None
        self._segments.submit(state, segment)
        self.followers.start(state)

    def _close(self, state: SequenceState) -> None:
        # Pinning the last segment is what enters its blocks in flight into the prefix cache.
        self._segments.retire(state)
        self._segments.set_pin(state, None)
        if state.beams:
            self._beams.release(state.beams)
        self.followers.close(state)
        for job in state.probe.jobs if state.probe else ():
            self._segments.end(job, keep=False)
        del self.by_sequence[state.sequence]

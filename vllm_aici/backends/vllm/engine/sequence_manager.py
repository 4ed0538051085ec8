"""Keeps vLLM's requests in step with the sequences of `core`.

Before every `schedule`, `reconcile` gives each sequence whatever it
needs now: a new segment, its old one for another step, a rest, or an end. Splices, forks, changes
of sampling and wrong guesses are all the same case: the segment's `edits` is out of date.
"""

import copy
from typing import TYPE_CHECKING

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request

from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.probes import Probes
from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.engine.shared_prefills import SharedPrefills
from vllm_aici.backends.vllm.engine.timing import FORK_S
from vllm_aici.backends.vllm.support import why_no_scores
from vllm_aici.core.run import Rest
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.host.supervisor import Birth

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# How far a leased sequence may sample beyond a lease's end before its controller has answered.
MAX_AHEAD = 4
_PROBES = p.Score, p.TopLogprobs


class SequenceManager:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._segments = segments = SegmentManager(scheduler)
        self.pins = segments.pins
        self.by_segment = segments.by_segment
        self.flush = segments.flush
        self.by_sequence: dict[Sequence, SequenceState] = {}
        self.prefills = SharedPrefills(segments, scheduler.max_model_len)
        self._probes = Probes(segments, self.prefills, why_no_scores(scheduler.vllm_config))

    def add(self, birth: Birth, carrier: Request, step_s: float) -> None:
        states = [SequenceState(birth.run, child, carrier) for child in birth.children]
        self.by_sequence.update((state.sequence, state) for state in states)
        if birth.parent is not None:
            parent = self.by_sequence[birth.parent]
            for state in states:
                state.backoff, state.started = copy.copy(parent.backoff), parent.started
                state.awaited = state.edit_likely = parent.awaited
            self.prefills.add(birth.context, [parent, *states], len(states) * FORK_S >= step_s)

    def reconcile(self, launch: bool = True) -> None:
        """Without `launch`, only let go of what finished sequences hold."""
        for prefill in self.prefills.pending[:]:
            if prefill.states[0].prefills[0] is prefill and (launch or not prefill.wanted):
                self.prefills.advance(prefill)
        crowded = self._crowded()
        for state in list(self.by_sequence.values()):
            if not state.prefills and (
                state.sequence.finish_reason or (launch and not state.postponed)
            ):
                self._advance(state, crowded)
        self.flush()

    def hold(self, careful: bool) -> bool:
        """Keep segments with nothing to do out of the next step. Return whether any may run.

        With `careful`, none goes ahead of a controller that has yet to answer.
        """
        any_runs = False
        for request_id, state in self.by_segment.items():
            if (segment := self._scheduler.requests.get(request_id)) is None:
                continue  # a shared prefill's, which vLLM stopped at the end of the context
            if state.segment is not None and segment is state.segment:
                runs = state.postponed or self._wants_step(state, state.segment, careful)
            else:
                runs = segment.num_computed_tokens < segment.num_prompt_tokens
            if runs:
                any_runs = True
            else:
                # `schedule` begins by counting its step, so this skips exactly the next one.
                segment.next_decode_eligible_step = self._scheduler.current_step + 2
            # Drafts pay only where one mask lasts, and the sampler hook handles one row.
            if segment.has_extras or not state.sequence.leased:
                segment.spec_token_ids = []
        return any_runs

    def postpone(self, state: SequenceState, output: EngineCoreOutput) -> bool:
        """Mark a sequence that takes the next step whatever its controller makes of this output."""
        sequence, segment, sample = state.sequence, state.segment, state.sequence.call
        state.postponed = (
            type(sample) is p.Sample
            and not (sample.lease or sample.splices or sample.edit_likely or state.backoff.slow)
            and segment is not None
            and state.edits == sequence.edits
            and segment.request_id == output.request_id
            and len(sequence) + 1 < state.run.limit(sequence)
        )
        return state.postponed

    def on_output(self, state: SequenceState, output: EngineCoreOutput, mask: bytes | None) -> None:
        if state.segment is not None and state.segment.request_id == output.request_id:
            if state.current:
                self._on_draws(state, output, mask)
            if output.finished:  # at the end of the context
                self._segments.retire(state)
        elif state.probe:
            self._probes.on_output(state, state.probe, output)

    def _on_draws(self, state: SequenceState, output: EngineCoreOutput, mask: bytes | None) -> None:
        readout = output.prompt_token_id_logprobs
        tracked = () if readout is None else readout.tolist()
        sample = state.sequence.call
        state.run.on_draws(state.sequence, [Draw(t, mask, *tracked) for t in output.new_token_ids])
        if isinstance(sample, p.Sample) and state.thinking:
            state.awaited, state.edit_likely = True, sample.edit_likely
            state.backoff.on_question()

    def _wants_step(self, state: SequenceState, segment: Segment, careful: bool) -> bool:
        sequence, sample = state.sequence, state.sequence.call
        in_flight = segment.num_output_placeholder_steps
        if not state.current or segment.num_tokens + in_flight >= (
            sequence.pad + state.run.limit(sequence)
        ):
            return False
        if not isinstance(sample, p.Sample):
            if sample is not None or careful or state.edit_likely or state.backoff.slow:
                return False
            return len(sequence.ahead) + in_flight < (MAX_AHEAD if sequence.leased else 1)
        if len(sequence.drawn) + in_flight < (sample.lease.max_tokens if sample.lease else 1):
            return True
        # The step would come after the last one that the controller has asked for.
        return not (sample.edit_likely or state.backoff.slow)

    def _advance(self, state: SequenceState, crowded: bool) -> None:
        sequence, call = state.sequence, state.sequence.call
        if sequence.finish_reason is not None:
            self._close(state)
        elif isinstance(call, p.Sample):
            if not state.current:
                self._segments.retire(state)
                # Draws of a segment that was retired between two answers no longer line up.
                sequence.ahead.clear()
                segment = self._segments.factory.sampling(
                    state.carrier, state.run.request, sequence, state.pin
                )
                state.segment, state.edits, state.pin = segment, sequence.edits, None
                self._segments.submit(state, segment)
        elif isinstance(call, _PROBES):
            self._segments.retire(state)
            self._probes.advance(state, call)
        elif not state.current or isinstance(call, Rest) or (crowded and state.backoff.slow):
            # It would hold a slot and blocks, perhaps those needed by the fork that it waits for.
            self._segments.retire(state)

    def _crowded(self) -> bool:
        running, waiting = self._scheduler.get_request_counts()
        return waiting > 0 and running >= self._scheduler.max_num_active_reqs

    def _close(self, state: SequenceState) -> None:
        # Pinning the last segment is what enters its blocks in flight into the prefix cache.
        self._segments.retire(state)
        self._segments.set_pin(state, None)
        for job in state.probe.jobs if state.probe else ():
            self._segments.end(job, keep=False)
        del self.by_sequence[state.sequence]

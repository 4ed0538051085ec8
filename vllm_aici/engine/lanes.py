"""Keeps vLLM's requests in step with the sequences of `core`.

Each sequence has a lane. Before every `schedule`, `reconcile` gives a lane whatever its sequence
needs now: a new segment, its old one for another step, a rest, or an end. Splices, forks, changes
of sampling and wrong guesses are all the same case: the segment's `edits` is out of date.
"""

import copy
from typing import TYPE_CHECKING

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request

from vllm_aici import protocol as p
from vllm_aici.core.run import Rest
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.engine.gates import Gates
from vllm_aici.engine.lane import Lane
from vllm_aici.engine.pace import FORK_S
from vllm_aici.engine.probes import Probes
from vllm_aici.engine.roster import Roster
from vllm_aici.engine.segments import Segment
from vllm_aici.engine.support import why_no_scores
from vllm_aici.supervisor import Birth

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# How far a leased sequence may sample beyond a lease's end before its controller has answered.
MAX_AHEAD = 4
_PROBES = p.Score, p.TopLogprobs


class Lanes:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._roster = roster = Roster(scheduler)
        self.pins = roster.pins
        self.by_segment = roster.by_segment
        self.flush = roster.flush
        self.by_sequence: dict[Sequence, Lane] = {}
        self.gates = Gates(roster, scheduler.max_model_len)
        self._probes = Probes(roster, self.gates, why_no_scores(scheduler.vllm_config))

    def add(self, birth: Birth, carrier: Request, step_s: float) -> None:
        lanes = [Lane(birth.run, child, carrier) for child in birth.children]
        self.by_sequence.update((lane.sequence, lane) for lane in lanes)
        if birth.parent is not None:
            parent = self.by_sequence[birth.parent]
            for lane in lanes:
                lane.pace, lane.started = copy.copy(parent.pace), parent.started
                lane.awaited = lane.edit_likely = parent.awaited
            self.gates.add(birth.context, [parent, *lanes], len(lanes) * FORK_S >= step_s)

    def reconcile(self, launch: bool = True) -> None:
        """Without `launch`, only let go of what finished sequences hold."""
        for gate in self.gates.closed[:]:
            if gate.lanes[0].gates[0] is gate and (launch or not gate.wanted):
                self.gates.advance(gate)
        crowded = self._crowded()
        for lane in list(self.by_sequence.values()):
            if not lane.gates and (lane.sequence.finish_reason or (launch and not lane.postponed)):
                self._advance(lane, crowded)
        self.flush()

    def hold(self, careful: bool) -> bool:
        """Keep segments with nothing to do out of the next step. Return whether any may run.

        With `careful`, none goes ahead of a controller that has yet to answer.
        """
        any_runs = False
        for request_id, lane in self.by_segment.items():
            if (segment := self._scheduler.requests.get(request_id)) is None:
                continue  # a gate's, which vLLM stopped at the end of the context
            if lane.segment is not None and segment is lane.segment:
                runs = lane.postponed or self._wants_step(lane, lane.segment, careful)
            else:
                runs = segment.num_computed_tokens < segment.num_prompt_tokens
            if runs:
                any_runs = True
            else:
                # `schedule` begins by counting its step, so this skips exactly the next one.
                segment.next_decode_eligible_step = self._scheduler.current_step + 2
            # Drafts pay only where one mask lasts, and the sampler hook handles one row.
            if segment.has_extras or not lane.sequence.leased:
                segment.spec_token_ids = []
        return any_runs

    def postpone(self, lane: Lane, output: EngineCoreOutput) -> bool:
        """Mark a lane that takes the next step whatever its controller makes of this output."""
        sequence, segment, sample = lane.sequence, lane.segment, lane.sequence.call
        lane.postponed = (
            type(sample) is p.Sample
            and not (sample.lease or sample.splices or sample.edit_likely or lane.pace.slow)
            and segment is not None
            and lane.edits == sequence.edits
            and segment.request_id == output.request_id
            and len(sequence) + 1 < lane.run.limit(sequence)
        )
        return lane.postponed

    def on_output(self, lane: Lane, output: EngineCoreOutput, mask: bytes | None) -> None:
        if lane.segment is not None and lane.segment.request_id == output.request_id:
            if lane.current:
                self._on_draws(lane, output, mask)
            if output.finished:  # at the end of the context
                self._roster.retire(lane)
        elif lane.probe:
            self._probes.on_output(lane, lane.probe, output)

    def _on_draws(self, lane: Lane, output: EngineCoreOutput, mask: bytes | None) -> None:
        readout = output.prompt_token_id_logprobs
        tracked = () if readout is None else readout.tolist()
        sample = lane.sequence.call
        lane.run.on_draws(lane.sequence, [Draw(t, mask, *tracked) for t in output.new_token_ids])
        if isinstance(sample, p.Sample) and lane.thinking:
            lane.awaited, lane.edit_likely = True, sample.edit_likely
            lane.pace.on_question()

    def _wants_step(self, lane: Lane, segment: Segment, careful: bool) -> bool:
        sequence, sample = lane.sequence, lane.sequence.call
        in_flight = segment.num_output_placeholder_steps
        if not lane.current or segment.num_tokens + in_flight >= (
            sequence.pad + lane.run.limit(sequence)
        ):
            return False
        if not isinstance(sample, p.Sample):
            if sample is not None or careful or lane.edit_likely or lane.pace.slow:
                return False
            return len(sequence.ahead) + in_flight < (MAX_AHEAD if sequence.leased else 1)
        if len(sequence.drawn) + in_flight < (sample.lease.max_tokens if sample.lease else 1):
            return True
        # The step would come after the last one that the controller has asked for.
        return not (sample.edit_likely or lane.pace.slow)

    def _advance(self, lane: Lane, crowded: bool) -> None:
        sequence, call = lane.sequence, lane.sequence.call
        if sequence.finish_reason is not None:
            self._close(lane)
        elif isinstance(call, p.Sample):
            if not lane.current:
                self._roster.retire(lane)
                # Draws of a segment that was retired between two answers no longer line up.
                sequence.ahead.clear()
                segment = self._roster.factory.sampling(
                    lane.carrier, lane.run.request, sequence, lane.pin
                )
                lane.segment, lane.edits, lane.pin = segment, sequence.edits, None
                self._roster.submit(lane, segment)
        elif isinstance(call, _PROBES):
            self._roster.retire(lane)
            self._probes.advance(lane, call)
        elif not lane.current or isinstance(call, Rest) or (crowded and lane.pace.slow):
            # It would hold a slot and blocks, perhaps those needed by the fork that it waits for.
            self._roster.retire(lane)

    def _crowded(self) -> bool:
        running, waiting = self._scheduler.get_request_counts()
        return waiting > 0 and running >= self._scheduler.max_num_active_reqs

    def _close(self, lane: Lane) -> None:
        # Pinning the last segment is what enters its blocks in flight into the prefix cache.
        self._roster.retire(lane)
        self._roster.set_pin(lane, None)
        for job in lane.probe.jobs if lane.probe else ():
            self._roster.end(job, keep=False)
        del self.by_sequence[lane.sequence]

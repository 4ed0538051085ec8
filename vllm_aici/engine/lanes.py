"""Keeps vLLM's requests in step with the sequences of `core`.

Each sequence has a lane. Before every `schedule`, `reconcile` gives a lane whatever its sequence
needs now: a new segment, its old one for another step, a rest, or an end. Splices, forks, changes
of sampling and wrong guesses are all the same case: the segment's `edits` is out of date.
"""

import copy
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request, RequestStatus

from vllm_aici import protocol as p
from vllm_aici.core.run import Run, Wait
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.engine.pace import Pace
from vllm_aici.engine.pins import Pin, Pins
from vllm_aici.engine.segments import Segment, SegmentFactory
from vllm_aici.engine.support import why_no_scores
from vllm_aici.supervisor import Birth

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# How far a leased sequence may sample beyond a lease's end before its controller has answered.
MAX_AHEAD = 4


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
    segment: Segment | None = None

    @property
    def wanted(self) -> bool:
        return any(lane.sequence.finish_reason is None for lane in self.lanes)


class Lanes:
    def __init__(self, scheduler: "Scheduler") -> None:
        self.pins = Pins(scheduler)
        self.by_sequence: dict[Sequence, Lane] = {}
        self.by_segment: dict[str, Lane] = {}
        self._scheduler = scheduler
        self._factory = SegmentFactory(scheduler.vllm_config, scheduler.hash_block_size)
        self._gates: list[Gate] = []
        self._ended: list[Segment] = []
        self._cannot_score = why_no_scores(scheduler.vllm_config)

    def add(self, birth: Birth, carrier: Request) -> None:
        lanes = [Lane(birth.run, child, carrier) for child in birth.children]
        self.by_sequence.update((lane.sequence, lane) for lane in lanes)
        if birth.parent is not None:
            parent = self.by_sequence[birth.parent]
            for lane in lanes:
                lane.pace, lane.started = copy.copy(parent.pace), parent.started
                lane.awaited = lane.edit_likely = parent.awaited
            self._add_gate(birth.context, [parent, *lanes])

    def reconcile(self, launch: bool = True) -> None:
        """Without `launch`, only let go of what finished sequences hold."""
        for gate in self._gates[:]:
            if gate.lanes[0].gates[0] is gate and (launch or not gate.wanted):
                self._advance_gate(gate)
        crowded = self._crowded()
        for lane in list(self.by_sequence.values()):
            if not lane.gates and (launch or lane.sequence.finish_reason):
                self._advance(lane, crowded)
        if self._ended:
            ended, self._ended = self._ended, []
            ids = [segment.request_id for segment in ended]
            self._scheduler.finish_requests(ids, RequestStatus.FINISHED_STOPPED)

    def hold(self, careful: bool) -> bool:
        """Keep segments with nothing to do out of the next step. Return whether any may run.

        With `careful`, none goes ahead of a controller that has yet to answer.
        """
        any_runs = False
        for request_id, lane in self.by_segment.items():
            if (segment := self._scheduler.requests.get(request_id)) is None:
                continue  # a gate's, which vLLM stopped at the end of the context
            if lane.segment is not None and segment is lane.segment:
                runs = self._wants_step(lane, lane.segment, careful)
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

    def on_output(self, lane: Lane, output: EngineCoreOutput, mask: bytes | None) -> None:
        if lane.segment is not None and lane.segment.request_id == output.request_id:
            if lane.current:
                self._on_draws(lane, output, mask)
            if output.finished:  # at the end of the context
                self._retire(lane)
        elif lane.probe:
            self._on_probe_output(lane, lane.probe, output)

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
                self._retire(lane)
                # Draws of a segment that was retired between two answers no longer line up.
                sequence.ahead.clear()
                segment = self._factory.sampling(lane.carrier, lane.run.request, sequence, lane.pin)
                lane.segment, lane.edits, lane.pin = segment, sequence.edits, None
                self._submit(lane, segment)
        elif isinstance(call, p.Score | p.TopLogprobs):
            self._retire(lane)
            self._advance_probe(lane, call)
        elif (
            not lane.current
            or isinstance(call, Wait | p.Ask | p.Idle)
            or (crowded and lane.pace.slow)
        ):
            # It would hold a slot and blocks, perhaps those needed by the fork that it waits for.
            self._retire(lane)

    def _crowded(self) -> bool:
        running, waiting = self._scheduler.get_request_counts()
        return waiting > 0 and running >= self._scheduler.max_num_active_reqs

    # Gates.

    def _add_gate(self, context: "array[int]", lanes: list[Lane]) -> None:
        gate = Gate(context, lanes)
        self._gates.append(gate)
        for lane in lanes:
            lane.gates.append(gate)

    def _advance_gate(self, gate: Gate) -> None:
        source = gate.lanes[0]
        if gate.segment is None:
            pin = self._pin(source.segment) if source.segment else self.pins.share(source.pin)
            # Each lane computes the last position anyway, for its logits.
            missing = len(gate.context) - 1 - (pin.covers(gate.context) if pin else 0)
            # A full context leaves no room to sample, so vLLM could not even compute it.
            fits = len(gate.context) < self._scheduler.max_model_len
            if gate.wanted and self.pins.enabled and missing > 0 and fits:
                self._retire(source)
                gate.segment = self._factory.prefill(source.carrier, gate.context, pin)
                self._submit(source, gate.segment)
                return
        elif gate.wanted and not _is_computed(gate.segment):
            return
        else:
            pin = self._end(gate.segment)
        self._gates.remove(gate)
        for lane in gate.lanes:
            lane.gates.popleft()
            if lane.segment is None:
                self._set_pin(lane, self.pins.share(pin))
        self.pins.release(pin)

    # Probes.

    def _advance_probe(self, lane: Lane, call: p.Score | p.TopLogprobs) -> None:
        context = lane.sequence.context
        if isinstance(call, p.TopLogprobs):
            if lane.probe is None:
                job = self._factory.prefill(
                    lane.carrier, context, self.pins.share(lane.pin), call.k
                )
                lane.probe = Probe([], deque(), {job: 0})
                self._submit(lane, job)
            return
        if lane.probe is None:
            todo = deque(i for i, tokens in enumerate(call.continuations) if tokens)
            lane.probe = Probe([0.0] * len(call.continuations), todo)
            if self._cannot_score:
                self._end_probe(lane, p.Refused(self._cannot_score, "RuntimeError"))
                return
            if not todo:
                self._end_probe(lane, p.Scores(lane.probe.scores))
                return
            if len(todo) > 1:
                self._add_gate(context[:], [lane])
                self._advance_gate(lane.gates[0])
        probe = lane.probe
        # Scoring takes no more of the batch than forking could.
        while probe.todo and not lane.gates and len(probe.jobs) < lane.run.context.config.max_forks:
            index = probe.todo.popleft()
            pin = self.pins.share(lane.pin)
            job = self._factory.scoring(lane.carrier, context, call.continuations[index], pin)
            probe.jobs[job] = index
            self._submit(lane, job)

    def _on_probe_output(self, lane: Lane, probe: Probe, output: EngineCoreOutput) -> None:
        job = next((job for job in probe.jobs if job.request_id == output.request_id), None)
        if job is None:
            return
        index = probe.jobs.pop(job)
        self._set_pin(lane, self._end(job))
        if isinstance(lane.sequence.call, p.TopLogprobs):
            ids, logprobs = output.prompt_token_id_logprobs.tolist()
            self._end_probe(lane, p.Likeliest(list(zip(map(int, ids), logprobs, strict=True))))
        elif isinstance(lane.sequence.call, p.Score):
            probe.scores[index] = float(output.new_prompt_logprobs_tensors.logprobs[:, 0].sum())
            if not probe.todo and not probe.jobs:
                self._end_probe(lane, p.Scores(probe.scores))

    def _end_probe(self, lane: Lane, reply: p.Scores | p.Likeliest | p.Refused) -> None:
        lane.probe, lane.awaited = None, True
        lane.run.on_probed(lane.sequence, reply)

    # Segments.

    def _submit(self, lane: Lane, segment: Segment) -> None:
        segment.continues_run = lane.started or lane.run.usage.steps > 0
        lane.started = True
        self.by_segment[segment.request_id] = lane
        self._scheduler.add_request(segment)

    def _pin(self, segment: Segment) -> Pin | None:
        return self.pins.share(segment.pin) or self.pins.take(segment)

    def _end(self, segment: Segment, keep: bool = True) -> Pin | None:
        pin = self._pin(segment) if keep else None
        self.pins.release(segment.pin)
        segment.pin = None
        del self.by_segment[segment.request_id]
        self._ended.append(segment)
        return pin

    def _retire(self, lane: Lane) -> None:
        if lane.segment is not None:
            lane.pin, lane.segment = self._end(lane.segment), None

    def _set_pin(self, lane: Lane, pin: Pin | None) -> None:
        self.pins.release(lane.pin)
        lane.pin = pin

    def _close(self, lane: Lane) -> None:
        # Pinning the last segment is what enters its blocks in flight into the prefix cache.
        self._retire(lane)
        self._set_pin(lane, None)
        for job in lane.probe.jobs if lane.probe else ():
            self._end(job, keep=False)
        del self.by_sequence[lane.sequence]


def _is_computed(segment: Segment) -> bool:
    """Whether its prompt is computed, or will be before any later step runs."""
    return segment.is_finished() or segment.num_computed_tokens >= segment.num_prompt_tokens

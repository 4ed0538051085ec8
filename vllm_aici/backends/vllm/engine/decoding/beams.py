"""Takes the steps of a beam search. Each beam is a throwaway segment on its parent's pin."""

from collections import deque
from collections.abc import Callable

from vllm.v1.engine import EngineCoreOutput

from vllm_aici.backends.vllm.engine.decoding.instructions import Conditions
from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.sequence_state import BeamStep, SequenceState
from vllm_aici.core.beams import BeamSearch
from vllm_aici.host.backend import Output
from vllm_aici.logits.analysis import row_cost


class Beams:
    def __init__(self, segments: SegmentManager, deliver: Callable[[Output], None]) -> None:
        self._segments = segments
        self._deliver = deliver

    def advance(self, state: SequenceState, search: BeamSearch) -> None:
        pins, context = self._segments.pins, state.run.context
        if (step := state.beams) is None:
            step = state.beams = BeamStep(deque([(0, pins.share(state.pin))]))
        fixed, per_token = row_cost(search.sampling, context.vocabulary.size)
        cost = fixed + per_token * len(search.live[0].sequence.context)
        while step.todo and len(step.jobs) < max(1, context.config.logits_memory_bytes // cost):
            index, pin = step.todo.popleft()
            beam = search.live[index].sequence
            job = self._segments.factory.sampling(state.carrier, state.run.request, beam, pin)
            job.mask = beam.mask
            step.jobs[job.request_id] = index, job
            self._segments.submit(state, job)

    def on_output(
        self, state: SequenceState, step: BeamStep, output: EngineCoreOutput, under: Conditions
    ) -> None:
        index, job = step.jobs.pop(output.request_id)
        step.pins[index] = self._segments.end(job)
        step.draws[index] = under.draws(output.new_token_ids, state.run.context.vocabulary.size)[0]
        if step.jobs or step.todo:
            return
        search, pins = state.run.searches.get(state.sequence), self._segments.pins
        draws = [draw for _, draw in sorted(step.draws.items())]
        self._deliver(Output(state.run, state.sequence, draws))
        if search and search is state.run.searches.get(state.sequence):
            todo = ((i, pins.share(step.pins[beam.parent])) for i, beam in enumerate(search.live))
            state.beams = BeamStep(deque(todo))
        else:
            # The controller will probably append something much like the best of them.
            self._segments.set_pin(state, pins.share(step.pins[0]))
            state.beams, state.awaited = None, True
        self.release(step)

    def release(self, step: BeamStep) -> None:
        for pin in (*step.pins.values(), *(pin for _, pin in step.todo)):
            self._segments.pins.release(pin)
        for _, job in step.jobs.values():
            self._segments.end(job, keep=False)

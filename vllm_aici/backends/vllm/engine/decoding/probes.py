"""Answers `Score` and `TopLogprobs` with throwaway segments, which append nothing."""

from collections import deque
from collections.abc import Callable

from vllm.v1.engine import EngineCoreOutput

from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.decoding.instructions import Conditions
from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.sequence_state import Probe, SequenceState
from vllm_aici.backends.vllm.engine.shared_prefills import SharedPrefills
from vllm_aici.host.backend import Output


class Probes:
    def __init__(
        self,
        segments: SegmentManager,
        prefills: SharedPrefills,
        deliver: Callable[[Output], None],
        cannot_score: str,
    ) -> None:
        self._segments = segments
        self._prefills = prefills
        self._deliver = deliver
        self._cannot_score = cannot_score

    def advance(self, state: SequenceState) -> None:
        context, call = state.sequence.context, state.sequence.call
        assert isinstance(call, p.Score | p.TopLogprobs)
        if isinstance(call, p.TopLogprobs):
            if state.probe is None:
                job = self._segments.factory.prefill(
                    state.carrier, context, self._segments.pins.share(state.pin), call.k
                )
                state.probe = Probe([], deque(), {job: 0})
                self._segments.submit(state, job)
            return
        if state.probe is None:
            todo = deque(i for i, tokens in enumerate(call.continuations) if tokens)
            state.probe = Probe([0.0] * len(call.continuations), todo)
            if self._cannot_score:
                self._finish(state, p.Refused(self._cannot_score, "RuntimeError"))
                return
            if not todo:
                self._finish(state, p.Scores(state.probe.scores))
                return
            if len(todo) > 1:
                self._prefills.add(context[:], [state])
                self._prefills.advance(state.prefills[0])
        probe = state.probe
        # Scoring takes no more of the batch than forking could.
        while (
            probe.todo
            and not state.prefills
            and len(probe.jobs) < state.run.context.config.max_forks
        ):
            index = probe.todo.popleft()
            pin = self._segments.pins.share(state.pin)
            job = self._segments.factory.scoring(
                state.carrier, context, call.continuations[index], pin
            )
            probe.jobs[job] = index
            self._segments.submit(state, job)

    def on_output(
        self, state: SequenceState, probe: Probe, output: EngineCoreOutput, under: Conditions
    ) -> None:
        job = next((job for job in probe.jobs if job.request_id == output.request_id), None)
        if job is None:
            return
        index = probe.jobs.pop(job)
        self._segments.set_pin(state, self._segments.end(job))
        if isinstance(state.sequence.call, p.TopLogprobs):
            (draw,) = under.draws(output.new_token_ids, state.run.context.vocabulary.size)
            assert draw.readout.step is not None
            self._finish(state, p.Likeliest(draw.readout.step.top))
        elif isinstance(state.sequence.call, p.Score):
            probe.scores[index] = float(output.new_prompt_logprobs_tensors.logprobs[:, 0].sum())
            if not probe.todo and not probe.jobs:
                self._finish(state, p.Scores(probe.scores))

    def _finish(self, state: SequenceState, reply: p.Scores | p.Likeliest | p.Refused) -> None:
        state.probe, state.awaited = None, True
        self._deliver(Output(state.run, state.sequence, reply))

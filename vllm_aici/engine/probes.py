"""Answers `Score` and `TopLogprobs` with throwaway segments, which append nothing."""

from collections import deque

from vllm.v1.engine import EngineCoreOutput

from vllm_aici import protocol as p
from vllm_aici.engine.gates import Gates
from vllm_aici.engine.lane import Lane, Probe
from vllm_aici.engine.roster import Roster


class Probes:
    def __init__(self, roster: Roster, gates: Gates, cannot_score: str) -> None:
        self._roster = roster
        self._gates = gates
        self._cannot_score = cannot_score

    def advance(self, lane: Lane, call: p.Score | p.TopLogprobs) -> None:
        context = lane.sequence.context
        if isinstance(call, p.TopLogprobs):
            if lane.probe is None:
                job = self._roster.factory.prefill(
                    lane.carrier, context, self._roster.pins.share(lane.pin), call.k
                )
                lane.probe = Probe([], deque(), {job: 0})
                self._roster.submit(lane, job)
            return
        if lane.probe is None:
            todo = deque(i for i, tokens in enumerate(call.continuations) if tokens)
            lane.probe = Probe([0.0] * len(call.continuations), todo)
            if self._cannot_score:
                self._finish(lane, p.Refused(self._cannot_score, "RuntimeError"))
                return
            if not todo:
                self._finish(lane, p.Scores(lane.probe.scores))
                return
            if len(todo) > 1:
                self._gates.add(context[:], [lane])
                self._gates.advance(lane.gates[0])
        probe = lane.probe
        # Scoring takes no more of the batch than forking could.
        while probe.todo and not lane.gates and len(probe.jobs) < lane.run.context.config.max_forks:
            index = probe.todo.popleft()
            pin = self._roster.pins.share(lane.pin)
            job = self._roster.factory.scoring(
                lane.carrier, context, call.continuations[index], pin
            )
            probe.jobs[job] = index
            self._roster.submit(lane, job)

    def on_output(self, lane: Lane, probe: Probe, output: EngineCoreOutput) -> None:
        job = next((job for job in probe.jobs if job.request_id == output.request_id), None)
        if job is None:
            return
        index = probe.jobs.pop(job)
        self._roster.set_pin(lane, self._roster.end(job))
        if isinstance(lane.sequence.call, p.TopLogprobs):
            ids, logprobs = output.prompt_token_id_logprobs.tolist()
            self._finish(lane, p.Likeliest(list(zip(map(int, ids), logprobs, strict=True))))
        elif isinstance(lane.sequence.call, p.Score):
            probe.scores[index] = float(output.new_prompt_logprobs_tensors.logprobs[:, 0].sum())
            if not probe.todo and not probe.jobs:
                self._finish(lane, p.Scores(probe.scores))

    def _finish(self, lane: Lane, reply: p.Scores | p.Likeliest | p.Refused) -> None:
        lane.probe, lane.awaited = None, True
        lane.run.on_probed(lane.sequence, reply)

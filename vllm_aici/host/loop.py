"""The loop that joins controllers to a back end: `prepare`, a forward pass, `deliver`."""

import time
from collections.abc import Mapping

from vllm_aici.core.run import Run
from vllm_aici.host.backend import Backend, Failure, Model, Output
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.sandbox.timing import IDLE_WAIT_S


class Host:
    def __init__(self, supervisor: Supervisor, backend: Backend) -> None:
        self.supervisor = supervisor
        self._backend = backend
        self._runs: dict[Run, None] = {}

    def submit(self, run: Run) -> None:
        """Queue a run, or raise `Refusal`. Either way, `remove` it afterwards."""
        self._runs[run] = self.supervisor.changed[run] = None
        self.supervisor.submit(run)

    def remove(self, run: Run, refused: bool = False) -> None:
        """Forget a run, ending it if need be."""
        self._adopt_births()
        reason = "fail" if run.error else run.chosen and run.chosen.finish_reason
        self.supervisor.context.counts[f"runs:{'refused' if refused else reason or 'abort'}"] += 1
        self.supervisor.abort(run)
        del self.supervisor.changed[run]
        self._runs.pop(run, None)  # a back end may refuse a run without submitting it

    def answer(self, run_id: str, ask_id: int, json: bytes) -> bool:
        run = next((run for run in self._runs if run.spec.run_id == run_id), None)
        return run is not None and self.supervisor.answer(run, ask_id, json)

    @property
    def owes_answer(self) -> bool:
        """Whether any controller owes an answer."""
        return any(sequence.owes_answer for run in self._runs for sequence in run.live.values())

    def prepare(self, admit: bool = True) -> bool:
        """Apply what controllers have said. Return whether a forward pass has work to do."""
        if admit:
            self.supervisor.admit()
        self.pump(0)
        deadline = time.monotonic() + IDLE_WAIT_S
        while not self._backend.schedule():
            if (remaining := deadline - time.monotonic()) <= 0 or not self.owes_answer:
                return False
            self.pump(remaining)
        return True

    def pump(self, timeout_s: float) -> None:
        self.supervisor.pump(timeout_s)
        self._adopt_births()

    def count(self, computed: Mapping[Run, int]) -> None:
        for run, num_tokens in computed.items():
            run.usage.steps += 1
            run.usage.computed_tokens += num_tokens

    def count_late(self) -> None:
        self.supervisor.context.counts["late_steps"] += 1

    def deliver(self, output: Output) -> None:
        run, sequence, result, drafts = output
        if sequence.finish_reason is not None:
            return
        if isinstance(result, list):
            run.on_draws(sequence, result, drafts)
        elif isinstance(result, Failure):
            run.fail(sequence, result.error)
        else:
            run.on_probed(sequence, result)
        self.supervisor.act(run)

    def turn(self, model: Model) -> bool:
        """All of one step, for an engine with no loop. Return whether it made a pass."""
        if not self.prepare():
            return False
        computed, outputs = model.step()
        self.count(computed)
        for output in outputs:
            self.deliver(output)
        return True

    def _adopt_births(self) -> None:
        for birth in self.supervisor.births:
            self._backend.add(birth)
        self.supervisor.births.clear()

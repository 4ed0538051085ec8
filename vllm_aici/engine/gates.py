"""Computes a context that several segments will share, once, before any of them starts."""

from array import array

from vllm_aici.engine.lane import Gate, Lane
from vllm_aici.engine.roster import Roster
from vllm_aici.engine.segments import Segment


class Gates:
    def __init__(self, roster: Roster, max_model_len: int) -> None:
        self.closed: list[Gate] = []
        self._roster = roster
        self._max_model_len = max_model_len

    def add(self, context: "array[int]", lanes: list[Lane], spare_pass: bool = False) -> None:
        gate = Gate(context, lanes, spare_pass)
        self.closed.append(gate)
        for lane in lanes:
            lane.gates.append(gate)

    def advance(self, gate: Gate) -> None:
        source = gate.lanes[0]
        if gate.segment is None:
            pin = (
                self._roster.pin(source.segment)
                if source.segment
                else self._roster.pins.share(source.pin)
            )
            missing = len(gate.context) - (pin.covers(gate.context) if pin else 0)
            # The last position alone is not worth waiting a step for. A lane that samples at once
            # computes it in any case, for its logits.
            worth_a_pass = missing > (0 if gate.spare_pass else 1)
            # A full context leaves no room to sample, so vLLM could not even compute it.
            fits = len(gate.context) < self._max_model_len
            if gate.wanted and self._roster.pins.enabled and worth_a_pass and fits:
                self._roster.retire(source)
                gate.segment = self._roster.factory.prefill(source.carrier, gate.context, pin)
                self._roster.submit(source, gate.segment)
                return
        elif gate.wanted and not _is_computed(gate.segment):
            return
        else:
            pin = self._roster.end(gate.segment)
        self.closed.remove(gate)
        for lane in gate.lanes:
            lane.gates.popleft()
            if lane.segment is None:
                self._roster.set_pin(lane, self._roster.pins.share(pin))
        self._roster.pins.release(pin)


def _is_computed(segment: Segment) -> bool:
    """Whether its prompt is computed, or will be before any later step runs."""
    return segment.is_finished() or segment.num_computed_tokens >= segment.num_prompt_tokens

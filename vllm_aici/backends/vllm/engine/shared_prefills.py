"""Computes a context that several segments will share, once, before any of them starts."""

from array import array

from vllm_aici.backends.vllm.engine.segment_manager import SegmentManager
from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState, SharedPrefill


class SharedPrefills:
    def __init__(self, segments: SegmentManager, max_model_len: int) -> None:
        self.pending: list[SharedPrefill] = []
        self._segments = segments
        self._max_model_len = max_model_len

    def add(
        self, context: "array[int]", states: list[SequenceState], spare_pass: bool = False
    ) -> None:
        prefill = SharedPrefill(context, states, spare_pass)
        self.pending.append(prefill)
        for state in states:
            state.prefills.append(prefill)

    def advance(self, prefill: SharedPrefill) -> None:
        source = prefill.states[0]
        pins = self._segments.pins
        if prefill.segment is None:
            context = prefill.context
            if pins.recurrent:
                # Each sequence needs the state before the last position, to compute its logits.
                # A segment that went on would overwrite that state.
                context = context[:-1]
                self._segments.retire(source)
            pin = self._segments.pin(source.segment) if source.segment else pins.share(source.pin)
            held = pins.usable(pin, pin.shared_with(context), len(context)) if pin else 0
            # The last position alone is not worth a step. A sequence that samples at once
            # computes it in any case, for its logits.
            worth_a_pass = held < (len(context) if prefill.spare_pass else len(prefill.context) - 1)
            # A full context leaves no room to sample, so vLLM could not even compute it.
            fits = len(prefill.context) < self._max_model_len
            if prefill.wanted and pins.enabled and worth_a_pass and fits:
                self._segments.retire(source)
                prefill.segment = self._segments.factory.prefill(source.carrier, context, pin)
                self._segments.submit(source, prefill.segment)
                return
        elif prefill.wanted and not _is_computed(prefill.segment):
            return
        else:
            pin = self._segments.end(prefill.segment)
        self.pending.remove(prefill)
        for state in prefill.states:
            state.prefills.popleft()
            if state.segment is None:
                self._segments.set_pin(state, pins.share(pin))
        pins.release(pin)


def _is_computed(segment: Segment) -> bool:
    """Whether its prompt is computed, or will be before any later step runs."""
    return segment.is_finished() or segment.num_computed_tokens >= segment.num_prompt_tokens

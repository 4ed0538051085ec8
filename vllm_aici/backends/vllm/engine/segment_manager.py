"""Hands segments to vLLM and takes them back, keeping count of their pins."""

from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

from vllm_aici.backends.vllm.engine.pins import Pin, Pins
from vllm_aici.backends.vllm.engine.segments import Segment, SegmentFactory
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class SegmentManager:
    def __init__(self, scheduler: "Scheduler") -> None:
        self.pins = Pins(scheduler)
        self.factory = SegmentFactory(scheduler.vllm_config, scheduler.hash_block_size)
        self.by_segment: dict[str, SequenceState] = {}
        self._scheduler = scheduler
        self._ended: list[Segment] = []

    def submit(self, state: SequenceState, segment: Segment) -> None:
        segment.continues_run = state.started or state.run.usage.steps > 0
        segment.sequence, state.started = state.sequence, True
        segment.keeps_trail = True
        self.by_segment[segment.request_id] = state
        self._scheduler.add_request(segment)

    def pin(self, segment: Segment, ending: bool = False) -> Pin | None:
        return self.pins.share(segment.pin) or self.pins.take(segment, ending)

    def end(self, segment: Segment, keep: bool = True) -> Pin | None:
        """Call `flush` before vLLM's scheduler runs again."""
        pin = self.pin(segment, ending=True) if keep else None
        self.pins.release(segment.pin)
        segment.pin = None
        del self.by_segment[segment.request_id]
        self._ended.append(segment)
        return pin

    def retire(self, state: SequenceState) -> None:
        if state.segment is not None:
            state.pin, state.segment = self.end(state.segment), None
            state.follower_pins, state.followers = [self.end(f) for f in state.followers], []

    def set_pin(self, state: SequenceState, pin: Pin | None) -> None:
        self.pins.release(state.pin)
        state.pin = pin

    def flush(self) -> None:
        """Finish the ended segments together, since vLLM walks its queues for each call."""
        if self._ended:
            ended, self._ended = self._ended, []
            ids = [segment.request_id for segment in ended]
            self._scheduler.finish_requests(ids, RequestStatus.FINISHED_STOPPED)

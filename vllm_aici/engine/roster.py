"""Hands segments to vLLM and takes them back, keeping count of their pins."""

from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

from vllm_aici.engine.lane import Lane
from vllm_aici.engine.pins import Pin, Pins
from vllm_aici.engine.segments import Segment, SegmentFactory

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class Roster:
    def __init__(self, scheduler: "Scheduler") -> None:
        self.pins = Pins(scheduler)
        self.factory = SegmentFactory(scheduler.vllm_config, scheduler.hash_block_size)
        self.by_segment: dict[str, Lane] = {}
        self._scheduler = scheduler
        self._ended: list[Segment] = []

    def submit(self, lane: Lane, segment: Segment) -> None:
        segment.continues_run = lane.started or lane.run.usage.steps > 0
        lane.started = True
        self.by_segment[segment.request_id] = lane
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

    def retire(self, lane: Lane) -> None:
        if lane.segment is not None:
            lane.pin, lane.segment = self.end(lane.segment), None

    def set_pin(self, lane: Lane, pin: Pin | None) -> None:
        self.pins.release(lane.pin)
        lane.pin = pin

    def flush(self) -> None:
        """Finish the ended segments together, since vLLM walks its queues for each call."""
        if self._ended:
            ended, self._ended = self._ended, []
            ids = [segment.request_id for segment in ended]
            self._scheduler.finish_requests(ids, RequestStatus.FINISHED_STOPPED)

"""On a decode server, receives a run's prompt from the prefill server before the run starts.

The connector loads the blocks into a segment of exactly the prompt, the *receiver*. That ends as
soon as they are in, without a forward pass, and the run's first segment starts on its pin. So a
controller may edit, fork or score from its first step, and the connector sees one ordinary request.
"""

from typing import TYPE_CHECKING

from vllm.v1.request import Request, RequestStatus

from vllm_aici.backends.vllm.engine.pins import Pin, Pins
from vllm_aici.backends.vllm.engine.segments import Segment, SegmentFactory
from vllm_aici.backends.vllm.transfer import is_decode_leg

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class Arrivals:
    def __init__(self, scheduler: "Scheduler", factory: SegmentFactory, pins: Pins) -> None:
        self._scheduler = scheduler
        self._factory = factory
        self._pins = pins
        self._receivers: dict[Request, Segment] = {}  # by carrier
        self._arrived: dict[Request, Pin] = {}

    def expect(self, carrier: Request) -> bool:
        """Begin to receive the carrier's prompt, if another server has computed it."""
        if not is_decode_leg(carrier.sampling_params, self._scheduler.vllm_config):
            return False
        self._receivers[carrier] = receiver = self._factory.receiver(carrier)
        self._scheduler.add_request(receiver)
        return True

    def poll(self) -> list[Request]:
        """The carriers whose runs may now start. Call it before vLLM schedules a step."""
        ready = [carrier for carrier, receiver in self._receivers.items() if self._has(receiver)]
        for carrier in ready:
            self._arrived[carrier] = self._pins.take(self._receivers[carrier], ending=True)
            self._end(carrier)
        return ready

    def take(self, carrier: Request) -> Pin | None:
        return self._arrived.pop(carrier, None)

    def cancel(self, carrier: Request) -> None:
        self._pins.release(self.take(carrier))
        if carrier in self._receivers:
            self._end(carrier)

    def _has(self, receiver: Segment) -> bool:
        if receiver.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return self._scheduler._handle_blocked_waiting_request(receiver)
        # The prompt was in this server's cache, or the transfer failed. Either way the run goes on.
        return receiver.is_finished() or receiver.num_computed_tokens >= receiver.num_prompt_tokens

    def _end(self, carrier: Request) -> None:
        # The connector then frees the prefill server's blocks, and keeps none of ours to send back.
        receiver = self._receivers.pop(carrier)
        self._scheduler.finish_requests([receiver.request_id], RequestStatus.FINISHED_ABORTED)

"""Log probabilities for the forced tokens of a reply, which no draw has given.

They are the prompt log probabilities of a throwaway segment. It belongs to no sequence, so the
controller goes on meanwhile, and only the reply waits.
"""

from typing import TYPE_CHECKING

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import RequestStatus

from vllm_aici.backends.vllm.engine.carriers import Carrier
from vllm_aici.backends.vllm.engine.segments import SegmentFactory
from vllm_aici.protocol import Step

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class ForcedLogprobs:
    def __init__(self, scheduler: "Scheduler", factory: SegmentFactory) -> None:
        self._scheduler = scheduler
        self._factory = factory
        self._jobs: dict[str, tuple[Carrier, range]] = {}  # by the segment's id
        self._waiting: dict[Carrier, str] = {}

    def request(self, carrier: Carrier) -> None:
        """Begin to score what the reply waits for, unless that is under way."""
        run = carrier.run
        if not (run.reply and run.reply.unscored) or carrier in self._waiting:
            return
        sequence, span = run.chosen, run.reply.unscored
        assert sequence is not None
        context = sequence.context[: sequence.pad + span.start]
        tokens = sequence.tokens(span.start, span.stop)
        top = run.spec.stack.options.logprobs or 1
        segment = self._factory.scoring(carrier.request, context, tokens, None, top)
        self._jobs[segment.request_id], self._waiting[carrier] = (carrier, span), segment.request_id
        self._scheduler.add_request(segment)

    def on_output(self, output: EngineCoreOutput) -> Carrier | None:
        """Return the carrier that can now go on, if this output was for one."""
        if output.request_id not in self._jobs:
            return None
        carrier, span = self._jobs[output.request_id]
        self.cancel(carrier)
        scores, sequence = output.new_prompt_logprobs_tensors, carrier.run.chosen
        rows = zip(span, scores.logprob_token_ids.tolist(), scores.logprobs.tolist(), strict=True)
        if sequence is None:  # it was cancelled meanwhile
            return carrier
        for position, ids, logprobs in rows:
            top = list(zip(ids[1:], logprobs[1:], strict=True))
            sequence.steps.setdefault(position, Step(ids[0], logprobs[0], top=top))
        return carrier

    def cancel(self, carrier: Carrier) -> None:
        if request_id := self._waiting.pop(carrier, None):
            del self._jobs[request_id]
            self._scheduler.finish_requests([request_id], RequestStatus.FINISHED_STOPPED)

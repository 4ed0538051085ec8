"""Log probabilities that no draw has given: those of the prompt, and of a reply's forced tokens.

They are the prompt log probabilities of a throwaway segment. It belongs to no sequence, so the
controller goes on meanwhile, and only the reply waits.
"""

from array import array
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
        # By the segment's id, the positions that it scores, or `None` for the request's prompt.
        self._jobs: dict[str, tuple[Carrier, range | None]] = {}
        self._waiting: dict[Carrier, str] = {}

    def request(self, carrier: Carrier) -> None:
        """Begin to score what the reply waits for, unless that is under way."""
        run, request, span = carrier.run, carrier.request, None
        if carrier in self._waiting:
            return
        if carrier.awaits_prompt_logprobs:
            params, prompt = request.sampling_params, list(request.prompt_token_ids)
            start = 1 + (params.prompt_logprob_start or 0)
            context, tokens, top = (
                array("i", prompt[:start]),
                prompt[start:],
                params.prompt_logprobs,
            )
        elif run.reply and run.reply.unscored:
            sequence, span = run.chosen, run.reply.unscored
            assert sequence is not None
            context = sequence.context[: sequence.pad + span.start]
            tokens, top = sequence.tokens(span.start, span.stop), run.spec.stack.options.logprobs
        else:
            return
        segment = self._factory.scoring(request, context, tokens, None, top or 1)
        self._jobs[segment.request_id], self._waiting[carrier] = (carrier, span), segment.request_id
        self._scheduler.add_request(segment)

    def on_output(self, output: EngineCoreOutput) -> Carrier | None:
        """Return the carrier that can now go on, if this output was for one."""
        if output.request_id not in self._jobs:
            return None
        carrier, span = self._jobs[output.request_id]
        self.cancel(carrier)
        scores, sequence = output.new_prompt_logprobs_tensors, carrier.run.chosen
        if span is None:
            carrier.on_prompt_logprobs(scores)
            return carrier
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

"""The sampler hook: what a logits processor cannot do, in vLLM's GPU and CPU runners alike.

A processor gets no input once its request has begun, sees no logits from before the mask, and can
return nothing but logits. The hook wraps three methods of the runner to make up for that.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcRequestState

from vllm_aici.backends.vllm.worker.cpu_masks import apply_on_cpu
from vllm_aici.backends.vllm.worker.drafts import DraftChecker
from vllm_aici.backends.vllm.worker.messages import ReadoutKey, StepInput
from vllm_aici.backends.vllm.worker.processor import ProgramProcessor
from vllm_aici.backends.vllm.worker.proposals import ProposalHook


class SamplerHook:
    def __init__(self, runner: Any) -> None:
        self._sampler = sampler = runner.sampler
        states = LogitsProcRequestState.from_request_state(runner.req_states)
        self.processor = ProgramProcessor(runner.vllm_config, states)
        # vLLM's standalone CPU runner refuses `--logits-processors`, and has the same list.
        sampler.logits_processors.append(self.processor)
        self._readouts: dict[ReadoutKey, torch.Tensor] = {}
        self._drafts = DraftChecker(runner, self.processor.xp)
        self._step: StepInput | None = None  # while one that has controllers' rows is sampled
        self._proposals = ProposalHook(runner, self.processor.xp)

        masker, scorer = runner.structured_outputs_worker, runner.prompt_logprobs_worker
        self._sample, runner.sample = runner.sample, self.sample
        self._mask, masker.apply_grammar_bitmask = masker.apply_grammar_bitmask, self.apply_mask
        is_standalone = type(masker).__name__ == "CPUStructuredOutputsWorker"
        self._mask_ours = apply_on_cpu if is_standalone else self._mask
        self._scores = scorer.compute_prompt_token_id_logprobs
        scorer.compute_prompt_token_id_logprobs = self.take_readouts

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, step: Any) -> Any:
        if not isinstance(step, StepInput):
            result = self._sample(hidden_states, input_batch, step)
            self._drafts.check(result[0], input_batch, {})
            return result
        slots = self.processor.begin(step, input_batch)
        # vLLM asks a processor only once, when it admits a request, whether it has work to do.
        self._sampler.needs_logits_processing[slots] = True
        if hasattr(self._sampler, "may_mask_logits"):
            self._sampler.may_mask_logits[slots] = True
        self._step, self._proposals.guesses = step, step.guesses
        result = self._sample(hidden_states, input_batch, step)
        self._drafts.check(result[0], input_batch, step.draft_masks)
        self._step, self._readouts = None, self.processor.finish(result[0].sampled_token_ids)
        return result

    def apply_mask(
        self, logits: torch.Tensor, input_batch: Any, req_ids: list[str], bitmask: Any
    ) -> None:
        if self._step is None:
            self._mask(logits, input_batch, req_ids, bitmask)
            return
        if self.processor.reads_raw:
            self.processor.keep_raw(logits)  # they are masked in place
        masks = self._step.draft_masks
        self._mask_ours(logits, *self._drafts.with_masks(input_batch, req_ids, bitmask, masks))

    def take_readouts(self, *args: Any, **kwargs: Any) -> dict[Any, torch.Tensor]:
        readouts, self._readouts = self._readouts, {}
        return {**self._scores(*args, **kwargs), **readouts}

"""The sampler hook: what a logits processor cannot do, in vLLM's GPU and CPU runners alike.

A processor gets no input once its request has begun, sees no logits from before the mask, and can
return nothing but logits. The hook wraps three methods of the runner to make up for that.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcRequestState

from vllm_aici.backends.vllm.worker.drafts import DraftChecker, Masks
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
        self._draft_masks: Masks = {}  # of this step
        self._proposals = ProposalHook(runner, self.processor.xp)

        masker, scorer = runner.structured_outputs_worker, runner.prompt_logprobs_worker
        self._sample, runner.sample = runner.sample, self.sample
        self._mask, masker.apply_grammar_bitmask = masker.apply_grammar_bitmask, self.apply_mask
        self._scores = scorer.compute_prompt_token_id_logprobs
        scorer.compute_prompt_token_id_logprobs = self.take_readouts

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if not isinstance(grammar_output, StepInput):
            return self._sample_drafts(hidden_states, input_batch, grammar_output, {})
        slots = self.processor.begin(grammar_output, input_batch)
        # vLLM asks a processor only once, when it admits a request, whether it has work to do.
        self._sampler.needs_logits_processing[slots] = True
        if hasattr(self._sampler, "may_mask_logits"):
            self._sampler.may_mask_logits[slots] = True
        masks, self._proposals.guesses = grammar_output.draft_masks, grammar_output.guesses
        result = self._sample_drafts(hidden_states, input_batch, grammar_output, masks)
        self._readouts = self.processor.finish(result[0].sampled_token_ids)
        return result

    def _sample_drafts(
        self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any, masks: Masks
    ) -> Any:
        self._draft_masks = masks
        result = self._sample(hidden_states, input_batch, grammar_output)
        self._drafts.check(result[0], input_batch, masks)
        return result

    def apply_mask(
        self, logits: torch.Tensor, input_batch: Any, req_ids: list[str], bitmask: Any
    ) -> None:
        if self.processor.reads_raw:
            self.processor.keep_raw(logits)  # vLLM masks them in place
        masks = self._draft_masks
        self._mask(logits, *self._drafts.with_masks(input_batch, req_ids, bitmask, masks))

    def take_readouts(self, *args: Any, **kwargs: Any) -> dict[Any, torch.Tensor]:
        readouts, self._readouts = self._readouts, {}
        return {**self._scores(*args, **kwargs), **readouts}

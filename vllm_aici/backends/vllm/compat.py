"""Everything that differs between the vLLM versions that the plugin supports."""

from typing import TYPE_CHECKING, Any

from vllm import __version_tuple__
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.config import LoRAConfig

IS_0_34 = __version_tuple__[:2] == (0, 34)


class _StepCountingRequest(Request):
    """0.34 counts a request's tokens in flight, and not its steps."""

    @property
    def num_output_placeholder_steps(self) -> int:
        # Followers take no drafts. Elsewhere a wrong count can only waste a step.
        sequence = self.sequence
        may_draft = sequence and (sequence.leased or sequence.reads_drafts)
        may_draft = may_draft and not sequence.sampling.followers
        drafts = self.max_drafts if may_draft else 0
        return cdiv(self.num_output_placeholders - len(self.foreseen), 1 + drafts)

    @num_output_placeholder_steps.setter
    def num_output_placeholder_steps(self, steps: int) -> None:
        pass


SegmentBase: Any = _StepCountingRequest if IS_0_34 else Request


def is_prefix_cacheable(group: Any) -> bool:
    """`group` is the manager of one KV cache group."""
    if IS_0_34:
        return group.kv_cache_spec.prefix_cacheable
    return group.prefix_cacheable(group.manager_config)


def lora_allows_prompt_logprobs(lora: "LoRAConfig") -> bool:
    if IS_0_34:  # it has no such check, and by default lets an adapter change every module
        return "lm_head" not in " ".join(lora.target_modules or ["lm_head"])
    try:
        lora.validate_prompt_logprobs(SamplingParams(prompt_logprobs=0))
    except VLLMValidationError:
        return False
    return True

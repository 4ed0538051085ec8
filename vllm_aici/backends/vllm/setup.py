"""Reads the plugin's options and the model's vocabulary from vLLM's configuration."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from vllm.renderers.chat_utils.chat_template import load_chat_template
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_aici.backends.vllm.reasoning import reasoning_markers
from vllm_aici.config import Config
from vllm_aici.vocabulary import TokenizerSpec, spec_from_tokenizer

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class AdditionalConfig(dict[str, Any]):
    """Keeps our options out of torch.compile's cache key, since none of them changes a graph."""

    def compile_factors(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if key.partition("_")[0] != "aici"}


def config_of(vllm_config: "VllmConfig") -> Config | None:
    """The plugin's options, or `None` if it is switched off."""
    additional = vllm_config.additional_config
    if not isinstance(additional, dict) or "aici" not in additional:
        return None
    return Config.parse(additional["aici"]).sized_for(
        vllm_config.scheduler_config.max_num_seqs, vllm_config.model_config.max_model_len
    )


def tokenizer_spec(vllm_config: "VllmConfig") -> TokenizerSpec:
    model = vllm_config.model_config
    tokenizer = cached_tokenizer_from_config(model)
    eos_ids = [tokenizer.eos_token_id]
    generation_eos = model.try_get_generation_config().get("eos_token_id")
    for ids in generation_eos, getattr(model.hf_text_config, "eos_token_id", None):
        eos_ids += ids if isinstance(ids, list) else [ids]
    size = model.get_vocab_size()
    spec = spec_from_tokenizer(
        tokenizer,
        vocab_size=size,
        eos_ids=list(dict.fromkeys(i for i in eos_ids if i is not None and i < size)),
        chat_template=load_chat_template(vllm_config.additional_config.get("aici_chat_template")),
    )
    tool_parser = vllm_config.additional_config.get("aici_tool_parser")
    return replace(spec, reasoning=reasoning_markers(vllm_config), tool_parser=tool_parser)

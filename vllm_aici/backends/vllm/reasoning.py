"""What the server's reasoning parser takes for thinking, as data that a sandbox can hold."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_aici.vocabulary import Reasoning

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Harmony's parser reads channels, and names no markers.
HARMONY = "openai_gptoss"
ANALYSIS = "<|channel|>analysis<|message|>"
END, FINAL = "<|end|>", "<|start|>assistant<|channel|>final<|message|>"


def reasoning_markers(vllm_config: "VllmConfig") -> Reasoning | None:
    if not (name := vllm_config.structured_outputs_config.reasoning_parser):
        return None
    ids = cached_tokenizer_from_config(vllm_config.model_config).get_vocab()
    if name == HARMONY:
        if END not in ids:
            raise ValueError(f"the model speaks Harmony, but its tokenizer has no {END}")
        return Reasoning(ANALYSIS, END + FINAL, "required", (ids[END],))
    if plugin := vllm_config.structured_outputs_config.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(plugin)
    # Some parsers have markers only once thinking is switched on, by one name or the other.
    parser = _parser(vllm_config, {"thinking": True, "enable_thinking": True})
    fallback = vllm_config.reasoning_config
    opening = parser.reasoning_start_str or (fallback and fallback.reasoning_start_str)
    closing = parser.reasoning_end_str or (fallback and fallback.reasoning_end_str)
    if not (opening and closing):
        return None
    end_ids = (ids[closing], *parser.implicit_reasoning_end_token_ids) if closing in ids else ()
    return Reasoning(opening, closing, "implied" if _starts_inside(parser) else "optional", end_ids)


def expects_thinking(
    vllm_config: "VllmConfig", template_kwargs: dict[str, Any], prompt: Iterable[int]
) -> bool:
    """Only for a parser that has markers."""
    if vllm_config.structured_outputs_config.reasoning_parser == HARMONY:
        return True
    return not _parser(vllm_config, template_kwargs).is_reasoning_end(list(map(int, prompt)))


def _parser(vllm_config: "VllmConfig", template_kwargs: dict[str, Any]) -> Any:
    options, model = vllm_config.structured_outputs_config, vllm_config.model_config
    make = ReasoningParserManager.get_reasoning_parser(options.reasoning_parser)
    tokenizer = cached_tokenizer_from_config(model)
    return make(tokenizer, chat_template_kwargs=template_kwargs, model_config=model)


def _starts_inside(parser: Any) -> bool:
    """Whether it reads a reply with no marker as thinking."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    chat = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}])
    return bool(parser.extract_reasoning("unmarked", chat)[0])

"""What vLLM's sampling parameters ask of a reply, as the values that a stack takes."""

import json
from typing import Any

from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from vllm_aici.protocol import Format, ReplyOptions
from vllm_aici.registry import as_text


def reply_options(params: SamplingParams, reply_format: Format | None) -> ReplyOptions:
    """`params` have been through vLLM's input processor, which tokenizes `bad_words`."""
    return ReplyOptions(
        reply_format,
        params.stop,
        params.stop_token_ids,
        params.ignore_eos,
        params.min_tokens,
        params.allowed_token_ids,
        params.bad_words_token_ids or [],
        params.logprobs,
    )


def format_of(asked: StructuredOutputsParams, server_config: Any) -> Format:
    if asked.regex is not None:
        return Format("regex", asked.regex)
    if asked.choice is not None:
        return Format("choice", json.dumps(asked.choice))
    if asked.grammar is not None:
        return Format("grammar", asked.grammar)
    whitespace = not (asked.disable_any_whitespace or server_config.disable_any_whitespace)
    if asked.structural_tag is not None:
        return Format("structural_tag", asked.structural_tag, whitespace=whitespace)
    schema = {"type": "object"} if asked.json is None else asked.json
    return Format("json", as_text(schema), whitespace=asked.whitespace_pattern or whitespace)

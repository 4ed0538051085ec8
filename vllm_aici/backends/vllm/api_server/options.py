"""What vLLM's sampling parameters ask of a reply, as the values that a stack takes."""

import json
from typing import Any

from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import process_for_additional_properties

from vllm_aici.backends.vllm.support import why_no_scores
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Format, ReplyOptions
from vllm_aici.registry import as_text

MAX_TOP_LOGPROBS = 1024
_TAG_SOURCES = "tool_choice or response_format"


def reply_options(params: SamplingParams, reply_format: Format | None, config: Any) -> ReplyOptions:
    """`params` have been through vLLM's input processor, which tokenizes `bad_words`."""
    if params.logprobs is not None:
        if not 0 <= params.logprobs <= MAX_TOP_LOGPROBS:
            raise Refusal(f"beside a controller, logprobs may list {MAX_TOP_LOGPROBS} tokens")
        if config.model_config.logprobs_mode != "raw_logprobs":
            raise Refusal("beside a controller, logprobs need --logprobs-mode raw_logprobs")
        if cause := why_no_scores(config):
            raise Refusal(f"beside a controller, logprobs rest on score, and {cause}")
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


def format_of(asked: StructuredOutputsParams, config: Any) -> Format:
    server_config = config.structured_outputs_config
    if asked.regex is not None:
        return Format("regex", asked.regex)
    if asked.choice is not None:
        return Format("choice", json.dumps(asked.choice))
    if asked.grammar is not None:
        return Format("grammar", asked.grammar)
    whitespace = not (asked.disable_any_whitespace or server_config.disable_any_whitespace)
    if asked.structural_tag is not None:
        return Format("structural_tag", asked.structural_tag, _TAG_SOURCES, whitespace)
    schema = {"type": "object"} if asked.json is None else asked.json
    if asked.disable_additional_properties or server_config.disable_additional_properties:
        schema = process_for_additional_properties(schema)
    return Format("json", as_text(schema), whitespace=asked.whitespace_pattern or whitespace)

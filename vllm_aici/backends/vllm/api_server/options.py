"""What vLLM's sampling parameters ask of a reply, as the values that a stack takes."""

import json
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import process_for_additional_properties
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

from vllm_aici.backends.vllm.support import OUR_REQUESTS, why_no_scores
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Format, ReplyOptions
from vllm_aici.registry import as_text

MAX_TOP_LOGPROBS = 1024
_BESIDE = f"beside {OUR_REQUESTS}"
_TAG_SOURCES = "tool_choice or response_format"
# The model runner holds this in 32 bits, and multiplies and divides logits by it.
_REPETITION_PENALTIES = 1e-30, 1e30
# The sizes of its tables.
_MAX_LISTED_IDS, _MAX_STOP_IDS = 1024, 128


def check_sampling(params: SamplingParams) -> None:
    """Refuse what vLLM lets through to its model runner, where it would stop the engine."""
    least, most = _REPETITION_PENALTIES
    stop_ids = params.all_stop_token_ids if params.min_tokens else ()
    biases = (params.logit_bias or {}).values()
    rules = {
        f"repetition_penalty must be from {least:g} to {most:g}": (
            least <= params.repetition_penalty <= most
        ),
        # Each further choice adds one to the seed.
        "seed + n must fit in 64 bits": -(1 << 63) <= (params.seed or 0) <= (1 << 63) - params.n,
        f"allowed_token_ids may have {_MAX_LISTED_IDS} tokens": (
            len(params.allowed_token_ids or ()) <= _MAX_LISTED_IDS
        ),
        f"logit_bias may have {_MAX_LISTED_IDS} tokens": len(biases) <= _MAX_LISTED_IDS,
        f"with min_tokens, stop_token_ids and EOS may be {_MAX_STOP_IDS} tokens": (
            len(stop_ids) <= _MAX_STOP_IDS
        ),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise VLLMValidationError(f"{_BESIDE}, {'; '.join(broken)}")


def reply_options(params: SamplingParams, reply_format: Format | None, config: Any) -> ReplyOptions:
    """`params` have been through vLLM's input processor, which tokenizes `bad_words`."""
    if params.logprobs is not None:
        if not 0 <= params.logprobs <= MAX_TOP_LOGPROBS:
            raise Refusal(f"{_BESIDE}, logprobs may list {MAX_TOP_LOGPROBS} tokens")
        if config.model_config.logprobs_mode != "raw_logprobs":
            raise Refusal(f"{_BESIDE}, logprobs need --logprobs-mode raw_logprobs")
    lists_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
    if lists_logprobs and (cause := why_no_scores(config)):
        raise Refusal(f"{_BESIDE}, logprobs rest on score, and {cause}")
    return ReplyOptions(
        reply_format,
        params.stop,
        params.stop_token_ids,
        params.ignore_eos,
        params.min_tokens,
        params.allowed_token_ids,
        params.bad_words_token_ids or [],
        params.logprobs,
        shows_special_tokens=not params.skip_special_tokens,
    )


def format_of(asked: StructuredOutputsParams, config: Any) -> Format:
    server = config.structured_outputs_config
    guidance = server.backend.startswith("guidance")
    if asked.regex is not None:
        return Format("regex", asked.regex, guidance=guidance)
    if asked.choice is not None:
        return Format("choice", json.dumps(asked.choice), guidance=guidance)
    if asked.grammar is not None:
        return Format("grammar", asked.grammar, guidance=guidance)
    whitespace = not (asked.disable_any_whitespace or server.disable_any_whitespace)
    if asked.structural_tag is not None:
        return Format("structural_tag", asked.structural_tag, _TAG_SOURCES, whitespace, guidance)
    if asked.json_object is False:
        raise Refusal("structured_outputs.json_object must be true; for no format, leave it out")
    schema = {"type": "object"} if asked.json is None else asked.json
    guidance = guidance or (server.backend == "auto" and _is_beyond_xgrammar(schema))
    if asked.disable_additional_properties or server.disable_additional_properties:
        schema = process_for_additional_properties(schema)
    spacing = asked.whitespace_pattern or whitespace
    return Format("json", as_text(schema), whitespace=spacing, guidance=guidance)


def _is_beyond_xgrammar(schema: Any) -> bool:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        return has_xgrammar_unsupported_json_features(parsed)
    except (ValueError, TypeError, RecursionError):
        return False  # our own compiler says what is wrong with it

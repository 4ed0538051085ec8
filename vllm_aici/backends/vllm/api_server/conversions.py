"""Keeps vLLM from losing, on the way to `SamplingParams`, what a controller needs."""

from typing import Any

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_aici.api.exchange import current_exchange
from vllm_aici.backends.vllm.api_server import conversation, overload
from vllm_aici.backends.vllm.engine.carriers import TRUNCATION_KEY
from vllm_aici.core.sampling import MIN_TEMPERATURE
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Sampling
from vllm_aici.registry import stacks
from vllm_aici.registry.formats import predicted_text
from vllm_aici.registry.presets import Presets
from vllm_aici.wrapping import wrap

# In `extra_args`, the text of a prediction, as bytes, until `frontend` makes the carrier.
PREDICTION_KEY = "aici_prediction"
# For `run-batch`, whose requests come through no middleware.
presets: Presets | None = None


def install() -> None:
    for kind in ChatCompletionRequest, CompletionRequest, TranscriptionRequest, TranslationRequest:
        wrap(kind, "to_beam_search_params", _refuse_beam_search)
    for kind in ChatCompletionRequest, CompletionRequest, ResponsesRequest:
        wrap(kind, "to_sampling_params", _to_sampling_params)
    wrap(SamplingParams, "_verify_args", _keep_truncation)
    conversation.install()


def truncation(request: Any) -> dict[str, bytes]:
    """For `extra_args`. vLLM resets these in a greedy request, but a controller may turn it hot."""
    top_k = request.top_k and min(request.top_k, (1 << 31) - 1)
    values = Sampling(top_p=request.top_p, top_k=top_k, min_p=request.min_p)
    return {TRUNCATION_KEY: msgspec.msgpack.encode(values)}


def _keep_truncation(verify: Any, params: SamplingParams) -> None:
    """This is the last call before a greedy request's values are reset."""
    verify(params)
    extra = params.extra_args or {}
    is_truncated = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
    if is_truncated and params.temperature < MIN_TEMPERATURE and _has_controller(extra):
        params.extra_args = {**extra, **truncation(params)}


def _has_controller(given: dict[str, Any] | None) -> bool:
    if exchange := current_exchange.get():
        preset = exchange.assignment.enforced
    else:  # the default preset, if it may yet fall on this request
        preset = presets.table.presets.get(presets.table.default) if presets else None
        preset = preset if preset and preset.mode == "enforce" and preset.share else None
    return bool(preset and preset.entries) or any(field in (given or ()) for field in stacks.FIELDS)


def _refuse_beam_search(convert: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    # vLLM drops `vllm_xargs` here, and would go on to answer with no controller at all.
    if _has_controller(request.vllm_xargs):
        raise VLLMValidationError("a controller cannot be combined with vLLM's beam search")
    if getattr(request, "prediction", None) is not None:
        raise VLLMValidationError("a prediction cannot be combined with vLLM's beam search")
    return convert(request, *args, **kwargs)


def _to_sampling_params(convert: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    asked = getattr(request, "prediction", None)
    try:
        prediction = predicted_text(asked)
    except Refusal as refusal:
        raise VLLMValidationError(str(refusal)) from None
    params, has_controller = convert(request, *args, **kwargs), _has_controller(request.vllm_xargs)
    if prediction or has_controller:
        overload.expect_runs()
    if exchange := current_exchange.get():
        exchange.has_prediction = asked is not None
    if has_controller or (exchange and exchange.assignment.side == "shadow"):
        params = conversation.attach(request, params)
    if prediction:
        params.extra_args = {**(params.extra_args or {}), PREDICTION_KEY: prediction}
    return params

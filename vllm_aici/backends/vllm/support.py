"""The modes and request features that cannot work with controllers, each refused by name."""

from typing import TYPE_CHECKING

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_aici.backends.vllm.transfer import unsupported_connectors

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreRequest

#: For refusals: what brings a request to the plugin.
OUR_REQUESTS = "a controller, a preset or a prediction"


def check_modes(config: "VllmConfig") -> None:
    model, parallel = config.model_config, config.parallel_config
    modes = {
        "a model that does not generate text": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "--skip-tokenizer-init": model.skip_tokenizer_init,
        "--return-sampling-mask": model.return_sampling_mask,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        **dict.fromkeys(unsupported_connectors(config), True),
        # It has none of our routes, and its requests would go round every preset.
        "the Rust front end (VLLM_USE_RUST_FRONTEND=1)": envs.VLLM_USE_RUST_FRONTEND,
        "--ec-transfer-config": config.ec_transfer_config,
        "--aux-output-config (routed experts)": config.aux_output_config.enabled,
        # Without it a long splice may never fit in a step, and would block the queue.
        "--no-enable-chunked-prefill with --max-num-batched-tokens below the context length": (
            not config.scheduler_config.enable_chunked_prefill
            and config.scheduler_config.max_num_batched_tokens < model.max_model_len
        ),
    }
    if found := [name for name, active in modes.items() if active]:
        raise ValueError(f"the aici plugin does not support {'; '.join(found)}")


def why_no_scores(config: "VllmConfig") -> str:
    """`score` rests on vLLM's prompt log probabilities, which some modes spoil."""
    if config.model_config.logprobs_mode.endswith("logits"):
        return "score cannot work with a --logprobs-mode of logits"
    if config.cache_config.kv_sharing_fast_prefill:
        return "score cannot work with --kv-sharing-fast-prefill"
    try:
        if config.lora_config:
            config.lora_config.validate_prompt_logprobs(SamplingParams(prompt_logprobs=0))
    except VLLMValidationError:
        return "score cannot work with LoRA adapters on lm_head"
    return ""


def check_request(request: "EngineCoreRequest") -> None:
    params = request.sampling_params
    features = {
        "logprob_token_ids": params.logprob_token_ids,
        "prompt_logprob_token_ids": params.prompt_logprob_token_ids is not None,
        "trace_decode_token_ids": params.trace_decode_token_ids,
        # Only the prefill server could place the prompt's images, and a run makes new requests.
        "images that only a prefill server has seen": not request.mm_features
        and isinstance(transfer := params.extra_args.get("kv_transfer_params"), dict)
        and transfer.get("mrope_position_delta"),
        "prompt embeddings": request.prompt_embeds is not None,
        # That cache frees an input after one request has read it, and a run makes many.
        "images or other media under --mm-processor-cache-type shm": any(
            feature.data and "address" in feature.data for feature in request.mm_features or ()
        ),
        "streaming input": request.resumable,
    }
    if found := [name for name, active in features.items() if active]:
        raise VLLMValidationError(f"{OUR_REQUESTS} cannot be combined with {'; '.join(found)}")

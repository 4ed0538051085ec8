"""Builds tiny models with random weights, large enough that every token of context matters."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NUM_TOKENS = 258  # two special ones, then the bytes
NARROW_LOGITS = 250
SIZES = {
    "vocab_size": 300,  # wider than the tokenizer, as in many real models
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.12,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 1,  # the tokenizer's is 0
}
SERVER_FLAGS = "--max-model-len", "512", "--kv-cache-memory-bytes", "20000000"
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    # This one's logits are narrower than the tokenizer instead.
    "sliding": lambda: transformers.MistralConfig(
        **{**SIZES, "vocab_size": NARROW_LOGITS}, sliding_window=40
    ),
    "gemma": lambda: transformers.Gemma3TextConfig(
        **SIZES,
        head_dim=64,
        query_pre_attn_scalar=64,
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"],
        tie_word_embeddings=False,
    ),
    "llama4": lambda: transformers.Llama4TextConfig(
        **SIZES,
        head_dim=64,
        intermediate_size_mlp=128,
        attention_chunk_size=64,
        no_rope_layers=[1, 0],
        interleave_moe_layer_step=0,
        moe_layers=[],
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **{**SIZES, "max_position_embeddings": 131_072},
        head_dim=64,
        num_local_experts=2,
        num_experts_per_tok=1,
        sliding_window=40,
    ),
    "mamba": lambda: transformers.GraniteMoeHybridConfig(
        **SIZES,
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        shared_intermediate_size=128,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=16,
        mamba_chunk_size=32,
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(
        **SIZES,
        head_dim=64,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        num_experts=2,
        num_experts_per_tok=2,  # or rounding could choose between them
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    ),
}


def build_model(kind, folder, guessable=False):
    """If it is `guessable`, its next token often follows from the last one alone."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())
    for name, weights in model.named_parameters():
        if name.endswith(".A_log"):  # as it is drawn, a recurrent state fades within a token
            weights.data.fill_(-5)
    if guessable:
        model.get_input_embeddings().weight.data *= 40
    model.save_pretrained(folder)
    pieces = ["<eos>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapped.save_pretrained(folder)
    return str(folder)


def build_drafter(method, target, folder):
    """Return the speculative configuration of a drafter for the model in the folder `target`.

    EAGLE and MTP get the target's last layer, turned down so that they guess from the last token.
    """
    config = {"method": method, "num_speculative_tokens": 2}
    if method == "draft_model":
        return {**config, "model": str(target)}
    weights, size = load_file(target / "model.safetensors"), SIZES["hidden_size"]
    head = {"fc.weight": torch.eye(size, 2 * size)}
    for name, tensor in weights.items():
        if name.startswith("model.layers.1."):
            is_output = name.endswith(("o_proj.weight", "down_proj.weight", "down_proj"))
            head[name.replace("model.layers.1.", "layers.0.")] = tensor * (0.02 if is_output else 1)
    if method == "mtp":
        for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            head[f"{norm}.weight"] = torch.zeros(size)
        weights |= {f"mtp.{name}": tensor for name, tensor in head.items()}
        save_file(weights, target / "both.safetensors")
        (target / "both.safetensors").replace(target / "model.safetensors")
        return config
    del head["layers.0.input_layernorm.weight"]
    sizes = {**SIZES, "num_hidden_layers": 1}
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    save_file(head, folder / "model.safetensors")
    return {**config, "model": str(folder)}


def build_adapter(seed, folder):
    torch.manual_seed(seed)
    rank, size, targets = 8, SIZES["hidden_size"], ["k_proj", "v_proj"]
    weights = {}
    for layer in range(SIZES["num_hidden_layers"]):
        for target in targets:
            name = f"base_model.model.model.layers.{layer}.self_attn.{target}"
            weights[f"{name}.lora_A.weight"] = torch.randn(rank, size) * 0.2
            weights[f"{name}.lora_B.weight"] = torch.randn(size, rank) * 0.2
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)

"""Tiny GGUF models with random weights, large enough that every token of context matters."""

import importlib.resources

import gguf
import numpy as np
from sentencepiece import SentencePieceProcessor

WIDTH, LAYERS, WINDOW = 64, 2, 16
SENTENCEPIECE = importlib.resources.files("mistral_common") / "data/tokenizer.model.v1"
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_ATTENTION = {
    **{f"{name}.weight": (WIDTH, WIDTH) for name in ("attn_q", "attn_k", "attn_v", "attn_output")},
    **{f"ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
    "ffn_norm.weight": (WIDTH,),
}
_LAYERS = {
    "llama": _ATTENTION,
    # Every other layer has a sliding window.
    "gemma2": {
        **_ATTENTION,
        "post_attention_norm.weight": (WIDTH,),
        "post_ffw_norm.weight": (WIDTH,),
    },
    "mamba": {
        "ssm_in.weight": (4 * WIDTH, WIDTH),
        "ssm_conv1d.weight": (2 * WIDTH, 4),
        "ssm_conv1d.bias": (2 * WIDTH,),
        "ssm_x.weight": (4 + 2 * 16, 2 * WIDTH),
        "ssm_dt.weight": (2 * WIDTH, 4),
        "ssm_dt.bias": (2 * WIDTH,),
        "ssm_a": (2 * WIDTH, 16),
        "ssm_d": (2 * WIDTH,),
        "ssm_out.weight": (WIDTH, 2 * WIDTH),
    },
}


def build(path, architecture="llama", vocab_size=600):
    """Its vocabulary is the start of Mistral's: three special tokens, the bytes, then pieces."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if architecture == "mamba" else WIDTH)
    writer.add_head_count(0 if architecture == "mamba" else 2)
    if architecture == "gemma2":
        writer.add_sliding_window(WINDOW)
    if architecture == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
    _add_vocabulary(writer, vocab_size)

    shapes = {"token_embd.weight": (vocab_size, WIDTH), "output_norm.weight": (WIDTH,)}
    if architecture != "gemma2":
        shapes["output.weight"] = vocab_size, WIDTH
    for layer in range(LAYERS):
        own = {"attn_norm.weight": (WIDTH,), **_LAYERS.get(architecture, {})}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    noise = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = np.ones(shape) if "norm" in name else noise.normal(0, 0.2, shape)
        writer.add_tensor(name, (-abs(values) if "ssm_a" in name else values).astype(np.float32))
    save(writer)
    return path


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, size):
    model = SentencePieceProcessor(model_proto=SENTENCEPIECE.read_bytes())
    kind = gguf.TokenType
    kinds = [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256, *[kind.NORMAL] * (size - 259)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(token) for token in range(size)])
    writer.add_token_scores([model.get_score(token) for token in range(size)])
    writer.add_token_types(kinds)
    writer.add_chat_template(CHATML)

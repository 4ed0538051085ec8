"""Write the test model as a GGUF file, with no PyTorch: `python ci/make_gguf.py NAME OUTPUT`.

It knows only SmolLM2's kind of model. For any other, download a GGUF or use llama.cpp's converter.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from fetch_model import fetch


def convert(name, output):
    folder = fetch(name)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    partial = output.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, folder)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for key, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        assert tensor["dtype"] == "BF16"
        data = np.frombuffer(tensor["data"], np.uint8)
        values = gguf.dequantize(data, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates a head's two halves together, and llama.cpp its neighbours.
            rows = np.arange(len(values)).reshape(-1, 2, head_size // 2)
            values = values[rows.transpose(0, 2, 1).ravel()]
        kind = np.float16 if values.ndim == 2 else np.float32
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), values.astype(kind))
    save(writer)
    partial.replace(output)


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    pieces = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {added["content"] for added in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(pieces)
    writer.add_token_types(
        [kinds.CONTROL if piece in control else kinds.NORMAL for piece in pieces]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))

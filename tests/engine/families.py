"""Tiny random models with the tokenizers and templates of reasoning families."""

import json
from importlib.resources import files

import torch
import transformers
from mistral_common.tokens.tokenizers.base import SpecialTokens
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.engine.tiny import CONFIGS, SIZES

QWEN_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""
HARMONY_SIZE = 200_019
TEKKEN_SIZE = 400


def save_tokenizer(folder, pieces, special, plain=(), **settings):
    """With no merges it writes text byte by byte, and still reads every token."""
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
    wrapped.save_pretrained(folder)


def qwen3(folder):
    special = "<|im_start|>", "<|im_end|>"
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    plain = "<think>", "</think>", "<tool_call>", "</tool_call>"
    save_tokenizer(
        folder, pieces, special, plain, eos_token=special[1], chat_template=QWEN_TEMPLATE
    )
    # Its configuration names experts, so data-parallel ranks step in waves; and it has none in its
    # layers, which on the CPU could not exchange tokens between ranks.
    return CONFIGS["llama4"]()


def gemma4(folder):
    special = "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    template = "{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}<|turn>model\n"
    save_tokenizer(folder, pieces, special, eos_token="<turn|>", chat_template=template)
    return CONFIGS["gemma"]()


def gpt_oss(folder):
    """vLLM renders and parses Harmony by its own ids, so the vocabulary has to be the real one."""
    encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    shown = bytes_to_unicode()
    raw = [bytes(encoding._inner.decode_bytes([token])) for token in range(HARMONY_SIZE)]
    pieces = ["".join(shown[byte] for byte in piece) for piece in raw]
    special = [piece for i, piece in enumerate(pieces) if encoding.is_special_token(i)]
    save_tokenizer(folder, pieces, special, eos_token="<|return|>", chat_template="unused")
    ends = [pieces.index("<|return|>"), pieces.index("<|call|>")]
    sizes = SIZES | {"vocab_size": HARMONY_SIZE, "hidden_size": 64, "eos_token_id": ends}
    sizes["max_position_embeddings"] = 131_072
    return transformers.GptOssConfig(
        **sizes, head_dim=64, num_local_experts=2, num_experts_per_tok=1, sliding_window=40
    )


def mistral(folder):
    """Tekken's first tokens, in the version that has grammars and `[THINK]`."""
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    names = [token.value for token in SpecialTokens]
    sizes = {"default_vocab_size": TEKKEN_SIZE, "default_num_special_tokens": len(names)}
    small = {
        "config": tekken["config"] | sizes | {"version": "v13"},
        "vocab": tekken["vocab"][: TEKKEN_SIZE - len(names)],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(small))
    sizes = SIZES | {"vocab_size": TEKKEN_SIZE, "eos_token_id": names.index("</s>")}
    return transformers.MistralConfig(**sizes, sliding_window=None)


def build(family, folder, weights=True):
    folder.mkdir(exist_ok=True)
    config = family(folder)
    if weights:
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    else:
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.save_pretrained(folder)
    return str(folder)

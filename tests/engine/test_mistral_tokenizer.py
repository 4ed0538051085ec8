"""vLLM's own wrapper around Mistral's tokenizers, which are not Hugging Face's."""

import shutil
from importlib.resources import files

import pytest

from vllm_aici.controller.chat import render_chat
from vllm_aici.vocabulary import Vocabulary, spec_from_tokenizer


@pytest.mark.parametrize(
    ("bundled", "name"),
    [
        ("tekken_240911.json", "tekken.json"),
        ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    ],
)
def test_the_vocabulary_agrees_with_vllm(tmp_path, bundled, name):
    from vllm.tokenizers.mistral import MistralTokenizer

    shutil.copy(files("mistral_common") / "data" / bundled, tmp_path / name)
    theirs = MistralTokenizer.from_pretrained(str(tmp_path))
    spec = spec_from_tokenizer(theirs, vocab_size=len(theirs), eos_ids=[theirs.eos_token_id])
    ours, text = Vocabulary(spec), "Naïve football, 日本語."
    # SentencePiece puts a space in front of a whole text, and a controller's text gets none.
    spaced = f" {text}" if theirs.is_spm else text
    assert ours.tokenize(spaced) == theirs.encode(text, add_special_tokens=False)
    assert ours.detokenize(theirs.encode(text, add_special_tokens=True)) == spaced.encode()

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "Why?"},
    ]
    assert render_chat(ours, messages) == theirs.apply_chat_template(messages)
    tools = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {}}}]
    assert render_chat(ours, messages, tools) == theirs.apply_chat_template(messages, tools)
    begun = render_chat(ours, messages[1:2]) + theirs.encode("Yes.", add_special_tokens=False)
    appended = render_chat(ours, messages[3:], append=True, tokens=begun)
    assert begun + appended == theirs.apply_chat_template(messages[1:])

"""Chat templates give the ids that Transformers gives."""

import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from tests.constraint_tools import BYTES, SMOL, vocabulary_of
from vllm_aici.controller.chat import render_chat
from vllm_aici.vocabulary import Vocabulary, spec_from_tokenizer

QUESTION = {"role": "user", "content": "Name a <colour> & a café."}
REPLY = {"role": "assistant", "content": "Blue"}
MORE = {"role": "user", "content": "Another?"}
TOOLS = [{"type": "function", "function": {"name": "é<", "parameters": {"b": 1, "a": 2}}}]
TEMPLATE = """{{ bos_token }}
  {% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
{% for message in messages %}
  {% if message.role == 'system' %}{% continue %}{% endif %}
  {% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}
[{{ message.role }}] {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def expected(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def test_the_models_own_template(tokenizer):
    messages = [QUESTION, REPLY, MORE]
    assert render_chat(vocabulary_of("byte-level"), messages) == expected(tokenizer, messages)


def test_a_template_with_tools_and_extensions(tokenizer):
    spec = spec_from_tokenizer(tokenizer, vocab_size=49152, eos_ids=[2], chat_template=TEMPLATE)
    assert spec.tokens == vocabulary_of("byte-level").spec.tokens
    vocabulary = Vocabulary(spec)
    messages = [{"role": "system", "content": "Skipped"}, QUESTION]
    wanted = expected(tokenizer, messages, tools=TOOLS, chat_template=TEMPLATE)
    assert render_chat(vocabulary, messages, TOOLS) == wanted
    with pytest.raises(ValueError, match="no robots"):
        render_chat(vocabulary, [{"role": "robot", "content": ""}])


@pytest.mark.parametrize("ending", ["", "<|im_end|>"])
def test_appended_turns_continue_the_conversation(tokenizer, ending):
    vocabulary = vocabulary_of("byte-level")
    tokens = render_chat(vocabulary, [QUESTION]) + vocabulary.tokenize("Blue" + ending)
    tokens += render_chat(vocabulary, [MORE], append=True, tokens=tokens)
    assert tokens == expected(tokenizer, [QUESTION, REPLY, MORE])


def test_template_kwargs(tokenizer):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} quick{% endif %}"
    spec = spec_from_tokenizer(tokenizer, vocab_size=49152, eos_ids=[2], chat_template=template)
    for kwargs in {}, {"enable_thinking": False}:
        wanted = expected(tokenizer, [QUESTION], chat_template=template, **kwargs)
        assert render_chat(Vocabulary(spec), [QUESTION], kwargs=kwargs) == wanted


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="no chat template"):
        render_chat(Vocabulary(replace(BYTES.spec, chat_template=None)), [QUESTION])
    with pytest.raises(ValueError, match="each with a 'role'"):
        render_chat(BYTES, ["hello"])

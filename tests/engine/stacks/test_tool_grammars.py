"""The structural tags of vLLM's tool parsers, judged by xgrammar, whose notation they are."""

import json
import random

import pytest
import xgrammar
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag
from xgrammar.testing import _is_grammar_accept_string

from tests.engine.stacks.asking import CITY
from vllm_aici.generation.constraints import allowed_by
from vllm_aici.generation.formats import format_constraint
from vllm_aici.vocabulary import Vocabulary, byte_spec

VOCABULARY = Vocabulary(byte_spec())
SCHEMA = {
    **CITY,
    "$defs": {"City": {"enum": ["Oslo", "Rome"]}},
    "properties": {
        "city": {"$ref": "#/$defs/City"},
        "big": {"anyOf": [{"type": "string", "pattern": "^[a-z]{2}$"}, {"type": "null"}]},
    },
}
TOOLS = [
    ChatCompletionToolsParam(function={"name": name, "parameters": SCHEMA, "strict": True})
    for name in ("locate", "weather")
]
MODELS = "hermes llama qwen_3_coder glm_4_7 kimi minimax deepseek_r1 deepseek_v3_1 deepseek_v3_2"


def random_reply(source, seed):
    """It ends as soon as it may, and writes no escape, of which we allow more than xgrammar."""
    constraint = format_constraint(VOCABULARY, "structural_tag", source, True, "judge")
    choose, tokens = random.Random(seed).choice, []
    while not constraint.eos_allowed():
        mask = allowed_by(constraint, VOCABULARY)
        allowed = [token for token in range(256) if mask[token] and token != ord("\\")]
        tokens.append(choose([token for token in allowed if token > 32] or allowed))
        constraint.append_token(tokens[-1])
        assert len(tokens) < 6000, bytes(tokens)
    return bytes(tokens).decode()


@pytest.mark.parametrize("model", MODELS.split())
def test_what_we_allow_is_a_call_that_xgrammar_allows(model):
    required, auto = (
        json.dumps(get_model_structural_tag(model, TOOLS, choice, reasoning=False).model_dump())
        for choice in ("required", "auto")
    )
    theirs = xgrammar.Grammar.from_structural_tag(required)
    for seed in range(3):
        text = random_reply(required, seed)
        assert ("locate" in text or "weather" in text) and _is_grammar_accept_string(theirs, text)
    optional = format_constraint(VOCABULARY, "structural_tag", auto, True, "judge")
    for token in f"Let me see.{text}".encode():
        optional.append_token(token)
    assert optional.eos_allowed()

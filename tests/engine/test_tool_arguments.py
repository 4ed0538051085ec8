"""What we let a model write as a tool call, read back by the parsers of vLLM. No model runs."""

import json
import random

import jsonschema
import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tokenizers import get_tokenizer
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.structural_tag_registry import (
    SUPPORTED_STRUCTURAL_TAG_MODELS,
    get_model_structural_tag,
)

from tests.constraint_tools import BYTES, SMOL, at_random, generate
from vllm_aici.generation.formats import format_constraint

SCHEMA = {
    "type": "object",
    "$defs": {"Unit": {"enum": ["C", "F"]}},
    "properties": {
        "unit": {"allOf": [{"$ref": "#/$defs/Unit"}]},
        "code": {"type": "string", "pattern": "^a|b$", "minLength": 2, "maxLength": 4},
        "size": {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "null"}]},
        "days": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True},
    },
    "required": ["unit", "code", "size", "days"],
}
REQUEST = ChatCompletionRequest(
    messages=[{"role": "user", "content": "?"}],
    tools=[{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
)


def constraint_for(model):
    tag = get_model_structural_tag(model, REQUEST.tools, "required", reasoning=False)
    return format_constraint(BYTES, "structural_tag", tag.model_dump_json(), True, "write")


@pytest.mark.parametrize("model", sorted(SUPPORTED_STRUCTURAL_TAG_MODELS))
def test_every_parsers_tag_can_be_enforced(model):
    assert not constraint_for(model).eos_allowed()


@pytest.mark.parametrize(
    "name", ["qwen3_xml", "glm47", "minimax_m2", "deepseek_v32", "deepseek_v4"]
)
def test_the_parser_reads_valid_arguments(name):
    parser, tokenizer = ToolParserManager.get_tool_parser(name), get_tokenizer(SMOL)
    for seed in range(4):
        model = at_random(random.Random(seed), "<]/\nab", patience=0)
        text, _ = generate(constraint_for(parser.structural_tag_model), model, max_tokens=2000)
        calls = parser(tokenizer, REQUEST.tools).extract_tool_calls(text, REQUEST).tool_calls
        assert calls, text
        for call in calls:
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

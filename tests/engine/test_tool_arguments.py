"""vLLM's parsers as the judge of the calls that we write and read. No model runs."""

import json
import random
from functools import cache

import jsonschema
import pytest
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import (
    get_encoding,
    get_streamable_parser_for_assistant,
)
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.structural_tag_registry import (
    SUPPORTED_STRUCTURAL_TAG_MODELS,
    get_model_structural_tag,
)

from tests import call_examples
from tests.constraint_tools import BYTES, SMOL, at_random, generate
from vllm_aici.generation.formats import format_constraint
from vllm_aici.generation.replies import PARSERS, ReplyReader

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


@cache
def tokenizer_with(*markers):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(list(markers))
    return tokenizer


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
    parser, tokenizer = ToolParserManager.get_tool_parser(name), tokenizer_with()
    for seed in range(4):
        model = at_random(random.Random(seed), "<]/\nab", patience=0)
        text, _ = generate(constraint_for(parser.structural_tag_model), model, max_tokens=2000)
        calls = parser(tokenizer, REQUEST.tools).extract_tool_calls(text, REQUEST).tool_calls
        assert calls, text
        for call in calls:
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_each_parser_that_we_follow_exists():
    assert all(map(ToolParserManager.get_tool_parser, PARSERS))


@pytest.mark.parametrize("thinking", [None, "Which tool?"])
def test_we_read_the_calls_that_harmony_reads(thinking):
    text = call_examples.reply("openai", thinking=thinking)
    theirs = get_streamable_parser_for_assistant()
    for token in get_encoding().encode(f"{text}<|call|>", allowed_special="all"):
        theirs.process(token)
    parts = [(each.channel, each.recipient, each.content[0].text) for each in theirs.messages]
    vocabulary = call_examples.vocabulary_for("openai")
    reader = ReplyReader(vocabulary, tools=lambda: call_examples.TOOLS)
    reader.extend(vocabulary.tokenize(text))
    reader.finish()
    calls = [(to.removeprefix("functions."), json.loads(body)) for _, to, body in parts if to]
    assert calls and [(call.name, call.arguments) for call in reader.calls] == calls
    said = [body for channel, to, body in parts if channel != "analysis" and not to]
    assert reader.text == "".join(said)


@pytest.mark.parametrize("name", sorted(call_examples.FORMATS.keys() - {"openai"}))
def test_we_read_the_calls_that_the_parser_reads(name):
    vocabulary = call_examples.vocabulary_for(name)
    deepseek = [
        f"<｜tool▁{noun}▁{end}｜>" for noun in ("call", "calls") for end in ("begin", "end")
    ]
    tokenizer = tokenizer_with(*call_examples.SPECIALS.get(name, deepseek))
    request = ChatCompletionRequest(messages=REQUEST.messages, tools=call_examples.TOOLS)
    values = ["12", "true", "null", "a\n\n", " <b>é</b> ", '{"a": 1}', "\\u00e9\\", ""]
    replies = [call_examples.CALLS, *([("weather", {"city": value})] for value in values)]
    replies += [[("weather", {"days": days, "other": 1})] for days in (0, "soon")]
    if PARSERS[vocabulary.spec.tool_parser].style:
        replies.append([("weather", {"days": "007"})])
    for calls in replies:
        text = call_examples.reply(name, calls)
        parser = ToolParserManager.get_tool_parser(vocabulary.spec.tool_parser)
        theirs = parser(tokenizer, request.tools).extract_tool_calls(text, request)
        reader = ReplyReader(vocabulary, tools=lambda: call_examples.TOOLS)
        reader.extend(vocabulary.tokenize(text))
        reader.finish()
        found = [(c.function.name, json.loads(c.function.arguments)) for c in theirs.tool_calls]
        assert [(call.name, call.arguments) for call in reader.calls] == found, text
        assert reader.text.strip() == theirs.content.strip()

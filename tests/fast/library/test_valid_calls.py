"""`valid-calls`, on a scripted model that wants a wrong call, and failing that a right one."""

import json

import pytest

from pyaici import testing
from tests.call_examples import CALLS, FORMATS, TOOLS, reply, vocabulary_for
from vllm_aici.generation.replies import ReplyReader

OSLO = [("weather", {"city": "Oslo", "days": 3})]


def run(parser, *texts, tools=TOOLS, **options):
    """The model's first choices spell the first text, its second choices the second, and so on."""
    vocabulary = vocabulary_for(parser)
    wanted = [[*vocabulary.tokenize(text), vocabulary.eos_ids[0]] for text in texts]

    def script(tokens):
        logits, own = [-30.0] * vocabulary.size, tokens[1:]
        for rank, text in reversed([*enumerate(wanted)]):
            if text[: len(own)] == own:
                logits[text[len(own)]] = -3.0 * rank
        return logits

    options = {"prompt": ">", "openai": True, "max_tokens": 700, **options}
    result = testing.run(
        "valid-calls", tokenizer=vocabulary.spec, script=script, tools=tools, check=True, **options
    )
    reader = ReplyReader(vocabulary, tools=lambda: tools)
    reader.extend(result.forks[0].token_ids[1:])
    reader.finish()
    return [(call.name, call.arguments) for call in reader.calls], result.result["repairs"]


@pytest.mark.parametrize("parser", FORMATS)
def test_a_wrong_argument_is_written_again(parser):
    wrong = [*CALLS[1:], ("weather", {"city": "Oslo", "days": 0})]
    right = [*CALLS[1:], *OSLO]
    assert run(parser, reply(parser, wrong), reply(parser, right)) == (right, 1)


@pytest.mark.parametrize(
    "wrong",
    [
        reply("hermes", [("get_weather", OSLO[0][1])]),
        reply("hermes", [("weather", {"town": "Oslo"})]),
        reply("hermes", OSLO).replace('"Oslo"', "'Oslo'"),
        reply("hermes", OSLO).replace("arguments", "parameters"),
    ],
    ids=["name", "required", "json", "envelope"],
)
def test_other_faults(wrong):
    assert run("hermes", wrong, reply("hermes", OSLO)) == (OSLO, 1)


def test_a_list_of_calls_that_is_not_json():
    right = reply("old-mistral", OSLO)
    assert run("old-mistral", right.replace('"Oslo"', "Oslo"), right) == (OSLO, 1)


def test_a_fault_that_no_mask_can_see():
    schema = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    wrong, right = ([("f", {"ids": ids})] for ids in ([1, 1], [1, 2]))
    assert run("hermes", reply("hermes", wrong), reply("hermes", right), tools=tools)[0] == right


def test_a_custom_tools_grammar():
    form = {"type": "grammar", "syntax": "lark", "definition": 'start: "go " /[0-9]+/'}
    tools = [{"type": "custom", "custom": {"name": "f", "format": form}}]
    wrong, right = ([("f", {"input": text})] for text in ("go on", "go 12"))
    assert run("hermes", reply("hermes", wrong), reply("hermes", right), tools=tools) == (right, 1)


def test_it_steps_aside():
    assert run("hermes", reply("hermes")) == (CALLS, 0)
    assert run("hermes", reply("hermes", [("rain", {})]), max_tokens=40) == ([("rain", None)], 0)
    bad = [{"type": "function", "function": {"name": "now", "parameters": {"$ref": "#/nowhere"}}}]
    assert run("hermes", reply("hermes", CALLS[1:]), tools=bad) == (CALLS[1:], 0)


def test_a_repair_keeps_to_the_requests_own_grammar_for_calls():
    """vLLM's grammar for `tool_choice` fixes the spaces in a call, and lets any arguments by."""
    begin, end = '<tool_call>\n{"name": "weather", "arguments": ', "}\n</tool_call>"
    tag = {"type": "tag", "begin": begin, "content": {"type": "json_schema", "json_schema": True}}
    wanted = {"type": "structural_tag", "format": {**tag, "end": end}}
    right = begin + json.dumps(OSLO[0][1])
    texts = begin + "3" + end, right + "\n" + end, right + end
    assert run("hermes", *texts, response_format=wanted) == (OSLO, 1)

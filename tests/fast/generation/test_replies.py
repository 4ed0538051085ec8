"""Reading a reply's parts as it is written, and writing a call under a constraint."""

import json
import random

import pytest

from tests.call_examples import CALLS, FORMATS, TOOLS, reply, vocabulary_for
from vllm_aici.generation.replies import CallConstraint, ReplyReader, Tools, check_parser
from vllm_aici.vocabulary import Reasoning


def read(parser, text, tools=TOOLS, thinks=False, reasoning=None):
    vocabulary = vocabulary_for(parser, reasoning)
    reader = ReplyReader(vocabulary, thinks, lambda: tools)
    reader.extend(vocabulary.tokenize(text))
    reader.finish()
    return reader


def accepts(parser, call, reader, tools=TOOLS):
    vocabulary = vocabulary_for(parser)
    constraint = CallConstraint(vocabulary, tools)
    try:
        for token in (*vocabulary.tokenize(bytes(reader.spelled[call.start : call.end])), 256):
            constraint.append_token(token)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("parser", FORMATS)
def test_parts_and_their_places(parser):
    reader = read(parser, reply(parser, thinking="Hm, é."))
    assert (reader.thinking, reader.text.strip()) == ("Hm, é.", "Let me see.")
    assert [(call.name, call.arguments) for call in reader.calls] == CALLS
    call = reader.calls[0]
    for value, span in [
        (call.name, call.name_span),
        *zip(call.arguments.values(), call.spans.values(), strict=True),
    ]:
        text = reader.spelled[span.start : span.end].decode()
        assert (json.loads(text) if span.is_json else text) == value


@pytest.mark.parametrize("parser", FORMATS)
def test_any_steps_and_rewinds_read_the_same(parser):
    vocabulary, rng, text = vocabulary_for(parser), random.Random(0), reply(parser, thinking="Hm.")
    tokens, whole = vocabulary.tokenize(text), read(parser, text)
    reader, count = ReplyReader(vocabulary, tools=lambda: TOOLS), 0
    wakers, starts = reader.wakers("call"), [call.start for call in whole.calls]
    while count < len(tokens):
        closed = reader.extend(tokens[count : count + 1])
        assert not closed or wakers >> tokens[count] & 1
        count += 1
        assert all(reader.held_from <= start for start in starts[len(reader.calls) :])
        if rng.random() < 0.1:
            reader.finish()
            reader.rewind(count := max(0, count - rng.randrange(12)))
    reader.finish()
    assert reader.parts == whole.parts


@pytest.mark.parametrize("parser", FORMATS)
def test_the_constraint_takes_just_the_valid_calls(parser):
    wrong = [("weather", {"days": 3}), ("weather", {"city": "Oslo", "days": 0}), ("rain", {})]
    for name, arguments in CALLS + wrong:
        reader = read(parser, reply(parser, [(name, arguments)]))
        (call,) = reader.calls
        is_valid = (name, arguments) in CALLS
        assert (Tools(TOOLS).fault(call.name, call.arguments) is None) == is_valid
        assert accepts(parser, call, reader) == is_valid, arguments


PATCH = 'start: "*** Begin" LF line+ "*** End"\nline: ("+" | "-") /(.*)/ LF\n%import common.LF'


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "glm47", "openai"])
@pytest.mark.parametrize(
    ("syntax", "grammar", "good", "bad"),
    [
        ("lark", PATCH, '*** Begin\n+a "b" \\n é\n*** End', "*** Begin\na\n*** End"),
        ("regex", r'^\d+ ".*"$', '12 "a"', "12 a"),
    ],
    ids=["lark", "regex"],
)
def test_a_custom_tools_grammar(parser, syntax, grammar, good, bad):
    form = {"type": "grammar", "syntax": syntax, "definition": grammar}
    tools = [{"type": "custom", "name": "patch", "format": form}]
    for text in good, bad:
        reader = read(parser, reply(parser, [("patch", {"input": text})]), tools)
        (call,) = reader.calls
        assert (Tools(tools).fault(call.name, call.arguments) is None) == (text == good)
        assert accepts(parser, call, reader, tools) == (text == good)


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {1}}</tool_call>', [("now", None)]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}}', [("now", {})]),
        ("hermes", "<tool_call>" + '{"a":' * 5000, [("", None)]),
        ("hermes", "Write <tool_call> before a call.", []),
        ("glm47", "Write <tool_call> before a call.", []),
        ("qwen3_coder", '<tool_call>{"name": "now"}</tool_call>', [("", None)]),
        ("mistral", "[TOOL_CALLS]now{} So.", [("now", {})]),
    ],
    ids=range(7),
)
def test_broken_calls_and_prose(parser, text, calls):
    reader = read(parser, text)
    assert [(call.name, call.arguments) for call in reader.calls] == calls
    assert calls or reader.text == text


def test_without_tools_a_call_is_text():
    assert read("hermes", reply("hermes"), tools=[]).text == reply("hermes")


def test_a_call_within_thinking():
    text = reply("glm47", text="Hm.")
    reader = read("glm47", text, thinks=True)
    assert not reader.calls and reader.stranded_call() == len("Hm.")
    assert read("glm47", text + " Or not.", thinks=True).stranded_call() is None
    assert read("glm47", text + "</think>", thinks=True).stranded_call() is None
    ended = read(
        "glm47", text, thinks=True, reasoning=Reasoning("<think>", "</think>", end_ids=(258,))
    )
    assert (ended.thinking, len(ended.calls)) == ("Hm.", 2)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "glm47", "deepseek_v32"])
def test_calls_that_may_be_stranded_in_thinking_are_held(parser):
    vocabulary = vocabulary_for(parser)
    reader = ReplyReader(vocabulary, True, lambda: TOOLS)
    reader.extend(vocabulary.tokenize("Hm."))
    for token in vocabulary.tokenize(reply(parser, text="") + "\n"):
        reader.extend([token])
        assert reader.held_from == len("Hm.")
    reader.extend(vocabulary.tokenize("Or not, since <tool_call> is no good here."))
    assert reader.held_from == len(reader.spelled)


def test_another_parser_is_refused_by_name():
    with pytest.raises(ValueError, match="'pythonic' cannot be followed"):
        check_parser("pythonic")

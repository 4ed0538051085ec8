"""A tool's arguments in XML are valid against their schema, as the style's parser reads them."""

import json

import pytest
from msgspec.structs import replace

from tests.constraint_tools import BYTES, generate, passes, wanting
from vllm_aici.generation.formats import format_constraint
from vllm_aici.vocabulary import Vocabulary

ELEMENTS = {
    "qwen_xml": "\n<parameter={key}>\n{text}\n</parameter>",
    "glm_xml": "\n<arg_key>{key}</arg_key>\n<arg_value>{text}</arg_value>",
    "minimax_xml": '\n<parameter name="{key}">{text}</parameter>',
    "deepseek_xml": '\n<｜DSML｜parameter name="{key}" string="{raw}">{text}</｜DSML｜parameter>',
}


def call(style, arguments):
    elements = (
        ELEMENTS[style].format(
            key=key,
            text=value if isinstance(value, str) else json.dumps(value),
            raw=json.dumps(isinstance(value, str)),
        )
        for key, value in (arguments.items() if isinstance(arguments, dict) else arguments)
    )
    return f"So <call f>{''.join(elements)}\n</call>"


def constraint(style, schema, vocabulary=BYTES):
    content = {"type": "json_schema", "style": style, "json_schema": schema}
    tag = {"type": "tag", "begin": "<call f>", "content": content, "end": "\n</call>"}
    source = json.dumps(
        {"format": {"type": "triggered_tags", "triggers": ["<call"], "tags": [tag]}}
    )
    return format_constraint(vocabulary, "structural_tag", source, True, "write")


def of_field(field, **more):
    return {"type": "object", "properties": {"a": field}, "required": ["a"], **more}


STRING = {"type": "string"}
NOT_X = {**STRING, "not": {"const": "x"}}
FIELDS = [
    ({**STRING, "pattern": "^a|b$", "maxLength": 3}, ["ax", "xb"], ["xx", "axxx"]),
    ({**STRING, "minLength": 2}, ["a\n", "<b>"], ["a", ""]),
    ({**STRING, "format": "date"}, ["2024-02-29"], ["2025-02-29"]),
    ({**STRING, "format": "email"}, ["a@b.org"], ["nobody"]),
    (NOT_X, ["y"], ["x"]),
    ({**STRING, "x-quote": "In Paris, 12.50"}, ["Paris"], ["Par", "Rome"]),
    ({"allOf": [{"$ref": "#/$defs/Unit"}], "description": "?"}, ["°C"], ["K", " °C"]),
    ({"enum": ["a", 1, None]}, ["a", 1, None], ["b", 2]),
    ({"anyOf": [{**STRING, "maxLength": 1}, {"type": "null"}]}, ["a", None], ["ab"]),
    ({"type": ["string", "integer"], "maxLength": 2, "maximum": 500}, ["ab", 123], ["abc", 501]),
    ({"type": "array", "items": {"$ref": "#/$defs/Unit"}}, [["°C"]], [["K"], "°C"]),
    ({"type": "integer", "multipleOf": 7}, [14], [15]),
    ({}, ["any text", [1]], []),
]


@pytest.mark.parametrize("style", ELEMENTS)
def test_each_value(style):
    for field, good, bad in FIELDS:
        schema = of_field(field, **{"$defs": {"Unit": {"enum": ["°C", "°F"]}}})
        valid = [v for v in good + bad if passes(constraint(style, schema), call(style, {"a": v}))]
        assert valid == good, field


PAIR = {"properties": {"a": STRING, "b": STRING}}


@pytest.mark.parametrize("style", ELEMENTS)
@pytest.mark.parametrize(
    ("schema", "bad", "good"),
    [
        (of_field(NOT_X), {"a": "x"}, {"a": "xy"}),
        ({**PAIR, "dependentRequired": {"a": ["b"]}}, {"a": "x"}, {"a": "x", "b": "y"}),
        ({"$ref": "#/$defs/A", "$defs": {"A": of_field({"const": 1})}}, {"b": "x"}, {"a": 1}),
    ],
    ids=["value", "dependent", "reference"],
)
def test_invalid_arguments_are_written_again(style, schema, bad, good):
    model = wanting(call(style, bad), call(style, good))
    text, streamed = generate(constraint(style, schema), model)
    assert text == call(style, good) and streamed[-1].startswith(b"So <call f>")


@pytest.mark.parametrize("style", ELEMENTS)
def test_undeclared_arguments(style):
    schema = {"additionalProperties": {"type": "integer"}}
    calls = [[("a", 1), ("b", 2)], [], [("a", 1), ("a", 2)], [("a", "x")]]
    assert [c for c in calls if passes(constraint(style, schema), call(style, c))] == calls[:2]


def test_arguments_stream_where_the_grammar_says_all():
    wanted = call("qwen_xml", {"a": "text"})
    text, streamed = generate(constraint("qwen_xml", of_field(STRING)), wanting(wanted))
    assert text == wanted and streamed[-1] == wanted.encode()


def test_padding_that_the_parser_would_keep_is_not_allowed():
    schema = of_field({"enum": ["x"]})
    assert not passes(constraint("glm_xml", schema), call("glm_xml", {"a": "\nx\n"}))
    assert not passes(constraint("qwen_xml", schema), call("qwen_xml", {"a": "\nx"}))


def test_elements_may_be_special_tokens():
    names = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</call>"]
    specials = (*BYTES.spec.special_tokens, *((name, 258 + i) for i, name in enumerate(names)))
    vocabulary = Vocabulary(replace(BYTES.spec, vocab_size=263, special_tokens=specials))

    def judge(value):
        judged = constraint("glm_xml", of_field(NOT_X), vocabulary)
        for token in vocabulary.tokenize(call("glm_xml", {"a": value}) + "<|im_end|>"):
            judged.append_token(token)

    judge("y")
    with pytest.raises(RuntimeError, match="fail 'not'"):
        judge("x")

"""A request's own format, as a constraint."""

import json
import random

import pytest
from llguidance import LLMatcher, grammar_from
from msgspec.structs import replace

from tests.fast.generation.test_machine import drive, wanting
from vllm_aici.generation.compiled import token_trie
from vllm_aici.generation.constraints import allowed_by
from vllm_aici.generation.formats import format_constraint
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.vocabulary import Vocabulary, byte_spec

BYTES = byte_spec()
WORDS = b"<tool", b"_call>", b'{"', b'":', b"name", b"\n</", b""
VOCABULARY = Vocabulary(
    replace(
        BYTES,
        vocab_size=len(BYTES.tokens) + len(WORDS),
        tokens=(*BYTES.tokens, *WORDS),
        special_tokens=(*BYTES.special_tokens, ("<|call|>", len(BYTES.tokens) + len(WORDS) - 1)),
    )
)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 3}, "n": {"type": "integer"}},
    "required": ["name"],
    "additionalProperties": False,
}


def accepts(kind, source, text):
    constraint = format_constraint(VOCABULARY, kind, source, True, "write")
    for token in VOCABULARY.tokenize(text):
        if token not in allowed_by(constraint, VOCABULARY):
            return False
        constraint.append_token(token)
    return constraint.eos_allowed()


@pytest.mark.parametrize(
    "kind, source, whitespace",
    [
        ("regex", r"name\w{1,3}/é", True),
        ("choice", '["name", "nap", "é\\n"]', True),
        ("grammar", 'root ::= "name" ("+" [0-9])+', True),
    ],
)
def test_exact_masks_are_those_of_llguidance_alone(kind, source, whitespace):
    grammar = grammar_from(kind, source)
    for seed in range(10):
        choose = random.Random(seed).choice
        theirs = LLMatcher(token_trie(VOCABULARY), grammar)
        ours = format_constraint(VOCABULARY, kind, source, whitespace, "match")
        for _ in range(25):
            allowed = [t for t, bit in enumerate(theirs.compute_logit_bias()) if bit]
            mask = allowed_by(ours, VOCABULARY)
            assert [t for t in range(VOCABULARY.size) if mask[t]] == allowed
            if (token := choose(allowed)) in VOCABULARY.eos_ids:
                break
            theirs.consume_token(token)
            ours.append_token(token)


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


ARGUMENTS = {"type": "json_schema", "json_schema": SCHEMA}
CALL, F = tag("<tool_call>f", ARGUMENTS, "\n</tool_call>"), '<tool_call>f{"name":"a"}\n</tool_call>'
TRIGGERED = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": [CALL]}
ANY = {"type": "any_text"}
NAME = "\n<parameter=name>\nab\n</parameter>"
XML = tag("<function=f>", {**ARGUMENTS, "style": "qwen_xml"}, "\n</function>")


@pytest.mark.parametrize(
    "format, good, bad",
    [
        (
            TRIGGERED,
            ["", "a <tool b", F, f"so {F} and {F}."],
            ["<tool_call>g", "<tool_call>", F.replace('"a"', "1"), F[:-1]],
        ),
        ({**TRIGGERED, "at_least_one": True, "stop_after_first": True}, [F], ["", f"a{F}", F + F]),
        ({**TRIGGERED, "excludes": ["<think>"]}, ["<thin"], ["a<think>"]),
        (
            {"type": "tags_with_separator", "tags": [CALL], "separator": ","},
            ["", F, f"{F},{F}"],
            [F + F, F + ",", "a"],
        ),
        (
            {"type": "sequence", "elements": [tag("<t>", ANY, ["</t>", "END"]), CALL]},
            [f"<t>a</</t>{F}", f"<t>END{F}"],
            [f"<t>aENDb</t>{F}", "<t>a</t>"],
        ),
        (
            {"type": "sequence", "elements": [ANY, {"type": "optional", "content": CALL}]},
            ["a", f"a {F}"],
            [],
        ),
        (tag("<|call|>x", ANY, "<|call|>"), ["<|call|>xab<|call|>"], ["<|call|>xab", "x<|call|>"]),
        (
            {
                "type": "repeat",
                "min": 1,
                "max": 2,
                "content": tag("(", {"type": "regex", "pattern": "a+"}, ")"),
            },
            ["(a)", "(aa)(a)"],
            ["", "()", "(a)(a)(a)"],
        ),
        (
            XML,
            [
                f"<function=f>{NAME}{n}\n</function>"
                for n in ("", "\n<parameter=n>\n12\n</parameter>")
            ],
            [
                "<function=f>\n</function>",
                f"<function=f>{NAME}\n<parameter=n>x</parameter>\n</function>",
            ],
        ),
    ],
)
def test_structural_tags(format, good, bad):
    source = json.dumps({"type": "structural_tag", "format": format})
    assert [text for text in good + bad if accepts("structural_tag", source, text)] == good


def test_the_older_notation_of_structural_tags():
    structure = {"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}
    source = json.dumps({"triggers": ["<f="], "structures": [structure]})
    assert accepts("structural_tag", source, "x <f=a>12</f> y")
    assert not accepts("structural_tag", source, "x <f=a>z</f>")


@pytest.mark.parametrize(
    "format, cause",
    [
        ({"type": "dispatch"}, "'dispatch' cannot be used"),
        ({**ARGUMENTS, "style": "gemma"}, "'gemma' cannot be used"),
        ({"type": "tag"}, "'end' is missing"),
    ],
)
def test_a_structural_tag_that_cannot_be_enforced_is_refused(format, cause):
    with pytest.raises(RuntimeError, match=cause):
        accepts("structural_tag", json.dumps({"format": format}), "")


def called(schemas, *texts):
    """What a model that wants `texts` writes, and how much of it is streamed before the end."""
    contents = {name: {"type": "json_schema", "json_schema": s} for name, s in schemas.items()}
    tags = [tag(f"<{name}>", content, ";") for name, content in contents.items()]
    source = json.dumps({"format": {"type": "triggered_tags", "triggers": ["<"], "tags": tags}})
    generate = Generate(Source("format", ("structural_tag", source, False, "write")), max_tokens=80)
    text, streamed = drive(generate, wanting(*texts))
    return text, streamed[-1]


def test_a_tool_s_arguments_are_written_again_if_they_fail_a_check():
    flags = {"type": "array", "items": {"type": "boolean"}}
    schemas = {"f": flags | {"uniqueItems": True}, "g": flags}
    lists = "true,true", "true,true,false", "true,false"
    wanted = [f"a <g>[false,false]; b <f>[{items}]; c" for items in lists]
    text, streamed = called(schemas, *wanted)
    assert text.startswith(wanted[2]) and streamed == len("a <g>[false,false]; b <f>")


def test_a_tool_s_arguments_stream_where_a_grammar_says_all_and_are_validated():
    schemas = {"f": {"type": "string", "format": "date"}}
    text, streamed = called(schemas, '<f>"2024-02-29";')
    assert text.startswith('<f>"2024-02-29";') and streamed == 16
    assert called(schemas, '<f>"2025-02-29";', '<f>"2025-02-28";')[0].startswith('<f>"2025-02-28";')


def test_a_reply_is_judged_whatever_its_whitespace():
    constraint = format_constraint(
        VOCABULARY, "structural_tag", json.dumps({"format": CALL}), False, "judge"
    )
    for token in VOCABULARY.tokenize(F.replace(":", ": ")):
        constraint.append_token(token)
    assert constraint.eos_allowed()

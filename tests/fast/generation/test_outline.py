"""Masks that replies share by their outlines, against llguidance asked afresh."""

import random

import pytest

from tests.constraint_tools import vocabulary_of
from tests.fast.generation.test_schema import CONDITION, INTEGER, STRING, TREE, record
from vllm_aici.generation import compiled
from vllm_aici.generation.constraints import JsonConstraint
from vllm_aici.generation.matcher import Matcher
from vllm_aici.generation.schema import compile_schema

SHORT = STRING | {"minLength": 2, "maxLength": 6}
SCHEMAS = [
    SHORT,
    record(a=SHORT, b={"enum": ["a", "ab", 1, 12]}, c=STRING | {"minLength": 3}),
    record(a={"anyOf": [SHORT, {"const": "abababab"}, STRING | {"pattern": "^b+$"}]}),
    record(a={"anyOf": [SHORT, {"type": "null"}]}, b=STRING | {"maxLength": 90}),
    {"properties": {"a": SHORT, "b": INTEGER}, "maxProperties": 2, "type": "object"},
    {"type": "array", "prefixItems": [SHORT], "items": {"enum": [1, "b"]}, "maxItems": 3},
    {"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 2}},
    {"anyOf": [record(a={"const": 1}, b=SHORT), record(a={"const": 2}, b=INTEGER)]},
    {"enum": [[1, "a"], [2, "b"], {"a": 1, "b": 1}, {"a": 2, "b": 2}]},
    CONDITION,
    TREE,
]
PIECES = [*'ab12 é\\n"""",,:[]{}', "ab", '":', '",', '"}', '":"', b"\xc3", b"\xa9"]


@pytest.mark.parametrize("whitespace", ["compact", "spaced", "flexible"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_shared_answer_is_the_one_that_llguidance_gives(schema, whitespace, monkeypatch):
    monkeypatch.setattr(compiled, "_PRIVATE", compiled._SHARED)
    vocabulary, rng = vocabulary_of("byte-level"), random.Random(0)
    liked = [vocabulary.tokenize(piece)[0] for piece in PIECES]
    lark = compile_schema(schema, whitespace).lark
    for _ in range(25):
        ours = JsonConstraint(vocabulary, schema, whitespace)._matcher
        plain = Matcher(vocabulary, "", lark)
        for _ in range(25):
            assert ours.allowed() == plain.allowed(), ours.text
            forced = ours.forced_tokens()
            assert forced == plain.forced_tokens(), ours.text
            choices = [token for token in liked if plain.accepts(token)]
            last = plain.allowed().bits.bit_length() - 1
            tokens = forced if forced and rng.random() < 0.8 else [rng.choice(choices or [last])]
            if tokens[0] in vocabulary.eos_ids:
                break
            for token in tokens:
                ours.consume(token)
                plain.consume(token)


def test_a_reply_with_other_values_computes_no_mask():
    vocabulary = vocabulary_of("byte-level")
    schema = record(name=SHORT, tags={"type": "array", "items": STRING})

    def masks_for(name, tag):
        matcher = JsonConstraint(vocabulary, schema, "compact")._matcher
        before = matcher._grammar.masks
        for piece in '{"', "name", '":"', name, '","', "tags", '":["', tag, '"]}':
            matcher.allowed()
            for token in vocabulary.tokenize(piece):
                matcher.consume(token)
        return matcher._grammar.masks - before

    compiled.grammars.forget()
    assert masks_for("Ann", "tall") > 5
    assert masks_for("Bob", "rather short") == 0

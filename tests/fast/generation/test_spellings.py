"""A mask removes only what is invalid, and bounds what is valid but endless."""

import json
import random
from itertools import permutations

import jsonschema
import pytest

from tests.constraint_tools import (
    BYTES,
    at_random,
    generate,
    matches,
    passes,
    vocabulary_of,
    wanting,
)
from tests.fast.generation.test_schema import INTEGER, STRING, record
from vllm_aici.generation import compiled
from vllm_aici.generation.constraints import JsonConstraint
from vllm_aici.generation.formats import format_constraint
from vllm_aici.generation.matcher import Matcher
from vllm_aici.generation.schema import compile_schema

TEXT = 'Kö/l "\\\n日😀a'


def written(schema, *wanted, **options):
    return generate(JsonConstraint(BYTES, schema, **options), wanting(*wanted), 1000)[0]


def respelled(text, rng):
    """`text` as a JSON string, with each character in any of its spellings."""

    def spell(char):
        units = char.encode("utf-16-be").hex(" ", 2).split()
        escaped = "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units)
        plain = json.dumps(char, ensure_ascii=False)[1:-1]
        return rng.choice([escaped, plain, plain.replace("/", "\\/")])

    return '"' + "".join(map(spell, text)) + '"'


@pytest.mark.parametrize(
    ("schema", "frame"),
    [
        (STRING, "%s"),
        ({"enum": [TEXT, TEXT[:2], "other"]}, "%s"),
        ({"const": {TEXT: [1]}}, "{%s: [1]}"),
        ({"pattern": "^K[à-ÿ]/\\w [^a-z]{2}\\s[一-龥][😀-🙏]a$"}, "%s"),
        ({"pattern": "😀a", "maxLength": len(TEXT)}, "%s"),
        ({"minLength": len(TEXT), "maxLength": len(TEXT)}, "%s"),
        (record(**{TEXT: INTEGER}), "{%s: 1}"),
        ({"propertyNames": {"enum": [TEXT]}}, "{%s: 1}"),
        ({"patternProperties": {"^Kö": INTEGER}, "additionalProperties": False}, "{%s: 1}"),
    ],
)
def test_every_escape(schema, frame):
    rng = random.Random(0)
    for _ in range(8):
        wanted = frame % respelled(TEXT, rng)
        assert written(schema, wanted) == wanted


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"not": {"const": "é"}}, r'"\u00E9"'),
        ({"not": {"pattern": "a"}}, r'"\u0061"'),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, r'{"\u0061": ""}'),
        ({"maxLength": 1}, r'"\u0061\u0061"'),
        ({"minLength": 2}, r'"\ud83d\ude00"'),
        ({"pattern": "^[😀-😂]$"}, r'"\ud83d\ude03"'),
        (STRING, r'"\ud83d"'),
        (STRING, r'"\ude00"'),
    ],
)
def test_an_escape_hides_nothing_from_the_masks(schema, text):
    constraint = JsonConstraint(BYTES, schema)
    constraint.checks()
    assert not matches(constraint, text)


def test_a_quote_in_each_common_style():
    schema = {"type": "string", "x-quote": "in Köln/Bonn, 😀"}
    for wanted in '"Köln/Bonn"', r'"K\u00f6ln/Bonn, \ud83d\ude00"', r'"K\u00f6ln\/Bonn"':
        assert written(schema, wanted) == wanted


@pytest.mark.parametrize(
    "schema",
    [{"enum": ["ab", "aa"]}, {"pattern": "^a[a-z]$"}, {"pattern": "^a[a-z]", "maxLength": 2}],
)
@pytest.mark.parametrize("invalid", [r'"a\n"', r'"a\u00e9"', r'"a\""'])
def test_a_backslash_that_was_meant_for_something_else_is_taken_back(schema, invalid):
    assert written(schema | STRING, invalid, '"ab"') == '"ab"'


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ['say "hi"', "a\\b\n", "a😀"]},
        STRING | {"pattern": '^("|a)\\n[\\\\b]\\t?$', "maxLength": 4},
        record(**{'"': {"const": "\t"}}),
        {"type": "object", "properties": {"a": {"const": 1}, "\n": {"const": 1}}},
    ],
)
def test_a_decoy_always_leaves_a_way_on(schema):
    rng = random.Random(0)
    for _ in range(15):
        text, _ = generate(JsonConstraint(BYTES, schema), at_random(rng, '"}\\\\\\nu0,', 40), 2000)
        jsonschema.validate(json.loads(text), schema)


def test_a_look_ahead_may_pass_the_end_of_a_decoy():
    constraint = JsonConstraint(BYTES, record(**{"é": INTEGER}))
    constraint.checks()
    assert constraint._matcher.after(list(b'{"\\q\x01"')).size


def test_a_pattern_for_a_field_that_cannot_be_written_is_refused():
    schema = {"$ref": "#/$defs/a", "$defs": {"a": record(**{"a/b": {"items": STRING}})}}
    JsonConstraint(BYTES, schema, patterns={"/a~1b/*": "x"})
    for path in "/a/b/*", "a~1b":
        with pytest.raises(ValueError, match="the schema has no field"):
            JsonConstraint(BYTES, schema, patterns={path: "x"})


def test_keys_are_forced_only_where_the_layout_is():
    for whitespace, forced in ("flexible", b""), ("compact", b'first name":'):
        constraint = JsonConstraint(BYTES, record(**{"first name": INTEGER}), whitespace)
        for token in b'{"':
            constraint.append_token(token)
        assert bytes(constraint.forced_tokens()) == forced


OPTIONAL = {"type": "object", "properties": {key: INTEGER for key in "abc"}}


@pytest.mark.parametrize("extra_keys", [False, True])
def test_a_skipped_key_may_come_later(extra_keys):
    for keys in permutations("abc"):
        wanted = json.dumps(dict.fromkeys(keys, 1), indent=2)
        assert written(OPTIONAL, wanted, extra_keys=extra_keys) == wanted


@pytest.mark.parametrize("unwanted", ["city", "c", "ab"])
def test_a_comma_that_was_meant_for_another_key_is_taken_back(unwanted):
    wanted = '{"b": 1, "c": 2}'
    assert written(OPTIONAL, f'{{"b": 1, "c": 2, "{unwanted}": 3}}', wanted) == wanted


def test_by_hand_the_masks_have_no_decoys():
    constraint = JsonConstraint(BYTES, OPTIONAL)
    for token in b'{"b": 1, "c": 2, "':
        constraint.append_token(token)
    assert [chr(t) for t in range(128) if constraint.token_allowed(t)] == ["\\", "a"]


def test_objects_against_a_validator():
    """Every order is allowed in which no key comes before a required one that precedes it."""
    rng = random.Random(0)
    for _ in range(120):
        declared = rng.sample("abcd", rng.randint(0, 3))
        schema = {"type": "object", "properties": {k: rng.random() < 0.9 for k in declared}}
        schema |= {"required": rng.sample("abcd", rng.randint(0, 2))}
        schema |= {"additionalProperties": rng.random() < 0.5}
        schema |= {
            f"{end}Properties": rng.randint(0, 4) for end in ("min", "max") if rng.random() < 0.4
        }
        judge, ordered = (
            jsonschema.Draft202012Validator(schema),
            [k for k in declared if k in schema["required"]],
        )
        orders = [keys for size in range(5) for keys in permutations("abcde", size)]
        try:
            start = Matcher(BYTES, "", compile_schema(schema).lark)
        except RuntimeError:
            assert not any(judge.is_valid(dict.fromkeys(keys)) for keys in orders), schema
            continue
        for keys in rng.sample(orders, 60):
            rank = {key: n for n, key in enumerate(declared)}
            is_in_order = all(
                earlier in keys[:n]
                for n, key in enumerate(keys)
                for earlier in ordered
                if rank[earlier] < rank.get(key, 9)
            )
            with start.trying():
                for token in json.dumps(dict.fromkeys(keys, 1)).encode():
                    assert start.allowed().size, (schema, start.text)
                    if not start.accepts(token):
                        break
                    start.consume(token)
                expected = is_in_order and judge.is_valid(dict.fromkeys(keys))
                assert start.is_complete() == expected, (schema, keys)


def test_more_optional_keys_than_there_are_bits():
    schema = {"type": "object", "properties": {f"k{n}": INTEGER for n in range(90)}}
    assert passes(JsonConstraint(BYTES, schema), '{"k89": 1, "k70": 1, "k0": 1}')
    for key in "k0", "k89":
        assert not passes(JsonConstraint(BYTES, schema), f'{{"{key}": 1, "{key}": 1}}')


@pytest.mark.parametrize(
    ("schema", "is_invited"),
    [
        ({"properties": {"a": {}}}, False),
        ({"properties": {}}, False),
        ({"allOf": [{"properties": {"a": {}}}, {"required": []}]}, False),
        ({"type": "object"}, True),
        ({"if": {"properties": {"a": {"const": 1}}}, "else": {"required": ["b"]}}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "unevaluatedProperties": INTEGER}, True),
        ({"properties": {"a": {}}, "patternProperties": {"^x": INTEGER}}, True),
        ({"properties": {"a": {}}, "propertyNames": {"maxLength": 1}}, True),
        ({"properties": {"a": {}}, "required": ["x"]}, True),
    ],
)
def test_undeclared_keys_need_an_invitation(schema, is_invited):
    assert passes(JsonConstraint(BYTES, schema), '{"x": 1}') == is_invited
    assert passes(JsonConstraint(BYTES, schema, extra_keys=True), '{"x": 1}')


@pytest.mark.parametrize(
    ("schema", "opening", "endless"),
    [
        ({"type": "number"}, "0.", "3"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "1.", "0"),
        ({"type": "number", "multipleOf": 0.01}, "2.5", "0"),
        ({"type": "number", "multipleOf": 7}, "7.", "0"),
        ({"type": "number", "multipleOf": 0.3, "minimum": 0, "maximum": 1}, "0.3", "0"),
        (INTEGER, "", "9"),
        ({"type": "string", "format": "time"}, '"12:00:00.', "3"),
        ({"type": "array"}, "[", "\n"),
        ({"type": "array"}, "[1,\n", " "),
        (record(a=INTEGER), '{"a"', "\t"),
    ],
)
def test_what_is_valid_but_endless_ends(schema, opening, endless):
    constraint = JsonConstraint(BYTES, schema)
    assert not matches(constraint, opening + endless * 300)
    assert len(opening) + 20 <= len(constraint.appended) <= 200


def test_the_end_of_a_run_of_whitespace_does_not_empty_an_array():
    assert written({"type": "array"}, "[" + "\n" * 99, "[" + "\n" * 20 + "1]").endswith("1]")


def test_a_schema_with_a_key_twice_is_refused():
    with pytest.raises(RuntimeError, match="the key 'type' is given twice"):
        JsonConstraint(BYTES, '{"items": {"type": "string", "type": "integer"}}')


def test_a_request_s_own_whitespace_pattern():
    def constraint():
        return format_constraint(BYTES, "json", json.dumps(OPTIONAL), " ", "write")

    assert passes(constraint(), '{ "a":  1}') and not passes(constraint(), '{\n"a": 1}')


@pytest.mark.parametrize("whitespace", ["flexible", "compact"])
def test_a_matcher_that_has_rolled_back_is_as_one_that_never_went_on(whitespace):
    vocabulary, rng = vocabulary_of("byte-level"), random.Random(0)
    item = {"properties": {"ab": STRING | {"maxLength": 3}, "b": INTEGER}, "required": ["b"]}
    schema = {
        "type": "array",
        "items": {"anyOf": [item | {"type": "object"}, {"enum": [1, 12, "a"]}]},
    }
    liked = [vocabulary.tokenize(piece)[0] for piece in [*'[{}}"""ab12,,: \\u0', '":', '",', '{"']]
    lark = compile_schema(schema, whitespace).lark
    for _ in range(6):
        compiled.grammars.forget()
        ours, tokens = JsonConstraint(vocabulary, schema, whitespace)._matcher, []
        for _ in range(150):
            fresh = Matcher(vocabulary, "", lark)
            for token in tokens:
                fresh.consume(token)
            assert ours.allowed() == fresh.allowed(), ours.text
            assert ours.forced_tokens() == fresh.forced_tokens(), ours.text
            choices = [token for token in liked if fresh.accepts(token)]
            if not choices or rng.random() < 0.15:
                ours.rollback(count := min(len(tokens), rng.randint(1, 5)))
                del tokens[len(tokens) - count :]
            else:
                tokens.append(rng.choice(choices))
                ours.consume(tokens[-1])


def test_a_long_reply_needs_no_new_masks_and_no_new_start(monkeypatch):
    schema = {"type": "array", "items": record(name=STRING, tags={"type": "object"})}
    matcher = JsonConstraint(BYTES, schema)._matcher
    monkeypatch.setattr(compiled, "_PRIVATE", compiled._SHARED)
    monkeypatch.setattr(matcher, "_start", None)
    masks = []
    for n in range(6):
        item = json.dumps({"name": "é" * n + "\n", "tags": {"k": "v" * n}}, indent=2)
        for token in f"{',' if n else '['}{item}".encode():
            matcher.consume(token)
            matcher.rollback(1)
            matcher.allowed()
            matcher.consume(token)
        masks.append(matcher._grammar.masks)
    assert masks[2] == masks[-1]


def test_examples_show_the_keys():
    schema = record(name=STRING, pets={"type": "array", "items": record(age=INTEGER)})
    assert json.loads(compile_schema(schema).examples) == [{"name": "", "pets": [{"age": 0}] * 2}]
    assert compile_schema({"type": "object"}).examples == b"[]"

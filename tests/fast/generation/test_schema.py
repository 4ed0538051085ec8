"""JSON Schema. Python's `jsonschema`, which the product does not use, is the judge."""

import json
import random
from datetime import date
from fractions import Fraction
from itertools import product

import jsonschema
import pytest

from tests.constraint_tools import BYTES, at_random, feed, generate, matches, passes, wanting
from vllm_aici.generation.constraints import JsonConstraint

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def constraint(schema, whitespace="flexible", extra_keys=True):
    return JsonConstraint(BYTES, schema, whitespace, extra_keys)


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


TREE = {
    "$ref": "#/$defs/tree",
    "$defs": {
        "tree": {
            "oneOf": [
                record(kind={"const": "leaf"}),
                record(kind={"const": "node"}, of={"items": {"$ref": "#/$defs/tree"}}),
            ]
        }
    },
}
DECIMAL = {
    "anyOf": [{"type": "number"}, STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}],
}
CONDITION = {
    "properties": {"unit": {"enum": ["m", "%"]}, "n": INTEGER},
    "if": {"properties": {"unit": {"const": "%"}}},
    "then": {"properties": {"n": {"maximum": 100}}},
    "else": {"required": ["n"]},
}
LISTS = {
    "$id": "urn:example:numbers",
    "$ref": "urn:example:list",
    "$defs": {
        "number": {"$dynamicAnchor": "item", "type": "number"},
        "list": {
            "$id": "urn:example:list",
            "items": {"$dynamicRef": "#item"},
            "$defs": {"any": {"$dynamicAnchor": "item"}},
        },
    },
}

# A schema, values that can be written, and values that cannot.
MASKED = [
    ({"const": "a\x01b\x7f"}, ["a\x01b\x7f"], ["ab"]),
    ({"enum": [2**53 + 1, {"a": [1.5]}]}, [2**53 + 1, {"a": [1.5]}], [2**53, {"a": [1]}]),
    ({"enum": ["a", "bb", 3], "type": "string", "minLength": 2}, ["bb"], ["a", 3]),
    ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0, 0.0, 0.51]),
    ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
    ({"items": [INTEGER], "additionalItems": False, "$schema": DRAFT_7}, [[1]], [["a"], [1, 2]]),
    ({"prefixItems": [INTEGER, STRING], "minItems": 1, "maxItems": 3}, [[1], [1, "", 0]], [[]]),
    ({"id": "x", "self": {}, "readonly": True, "format": "path"} | STRING, ["/"], [1]),
    ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
    ({"propertyNames": {"pattern": "^x", "maxLength": 2}}, [{"xa": 1}], [{"xaa": 1}, {"a": 1}]),
    (
        {"patternProperties": {"^n": INTEGER}, "additionalProperties": STRING},
        [{"a": ""}],
        [{"n": ""}],
    ),
    ({"properties": {"a": {}, "b": {}}, "minProperties": 2}, [{"b": 1, "c": 2}], [{"a": 1}]),
    ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, [{"b": 1}], [{"a": 1, "b": 2}]),
    ({"required": ["a", "b"]}, [{"b": 1, "c": 2, "a": 3}], [{"b": 1, "c": 2}]),
    ({"dependentRequired": {"a": ["b"]}}, [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {}], [{"a": 1}]),
    (
        {"$schema": DRAFT_7, "dependencies": {"a": {"maxProperties": 1}}},
        [{"a": 1}],
        [{"a": 1, "b": 1}],
    ),
    ({"oneOf": [INTEGER, {"$ref": "#/$defs/a"}], "$defs": {"a": {"type": "array"}}}, [1, []], [""]),
    ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{"a": 1, "b": 1}]),
    (TREE, [{"kind": "node", "of": [{"kind": "leaf"}]}], [{"kind": "node", "of": [{}]}]),
    (DECIMAL, [12.5, "12.5", "-.5"], ["-", "+.", ""]),
    (CONDITION, [{"unit": "%"}, {"unit": "m", "n": 101}], [{"unit": "%", "n": 101}, {"unit": "m"}]),
    ({"not": {"enum": ["a", None]}}, ["ab", True], ["a", None]),
    ({"not": {"type": "string", "pattern": "x"}}, ["a", 1], ["axa"]),
    ({"items": {"enum": [1, 2]}, "uniqueItems": True}, [[2, 1]], [[1, 2, 1]]),
    ({"contains": {"const": 7}}, [[1, 7, 2]], [[], [1, 2]]),
    (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"b": 1}],
    ),
    ({"allOf": [{"prefixItems": [{}]}], "unevaluatedItems": STRING}, [[1, ""]], [[1, 2]]),
    ({"pattern": '^["\\\\\n]{2}$|é'}, ['"\n', "\\\\", "aéa"], ['"', '"\n\\']),
    ({"pattern": r"^(?=.*\d)(?!.*\s).{3}$"}, ["a1b"], ["abc", "a 1"]),
    ({"minLength": 2, "maxLength": 2}, ["😀\n"], ["😀", "abc"]),
    ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2025-02-29", "1900-02-29", "2025-04-31"]),
    ({"format": "ipv6"}, ["::", "1::", "1:2:3:4:5:6:7::", "::1.2.3.4"], ["1::2::3", "1:2:3"]),
    (
        {"properties": {"a": {"type": "string", "pattern": "^a$", "minLength": 2}}},
        [{}],
        [{"a": "a"}],
    ),
    (LISTS, [[1]], [["a"]]),
]
CHECKED = [
    (
        {"uniqueItems": True},
        [[1, True, [1], {"a": 1}]],
        [[1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]],
    ),
    ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, [4, 9], [6]),
    ({"not": {"multipleOf": 5}}, [4], [10]),
    ({"contains": INTEGER, "maxContains": 1}, [["", 1]], [[1, 2]]),
    ({"pattern": r"^(.)\1$"}, ["aa"], ["ab"]),
    ({"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}}, [{"ab": 5}], [{"ab": 4}]),
    ({"items": {"format": "regex"}}, [["a+"]], [["a", "("]]),
    (
        {
            "anyOf": [{"properties": {"a": INTEGER}}, {"required": ["b"]}],
            "unevaluatedProperties": False,
        },
        [{"a": 1}],
        [{"a": "", "b": 1}],
    ),
    ({"$ref": DRAFT_7}, [{"type": "string"}], [{"type": 1}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), MASKED + CHECKED, ids=lambda v: dumps(v)[:50])
def test_keywords(schema, good, bad):
    kind = jsonschema.validators.validator_for(schema)
    judge = kind(schema, format_checker=kind.FORMAT_CHECKER)
    for value in good + bad:
        assert judge.is_valid(value) == any(value is one for one in good), "the test is wrong"
        assert passes(constraint(schema), dumps(value)) == judge.is_valid(value), value
    for value in bad if (schema, good, bad) in MASKED else ():
        masks_alone = constraint(schema)
        masks_alone.checks()
        assert not matches(masks_alone, dumps(value)), value


def test_nullable_holds_in_every_draft():
    schema = STRING | {"enum": ["a"], "nullable": True}
    assert passes(constraint(schema), "null")
    assert passes(constraint(schema | {"$schema": DRAFT_7}), "null")


def test_old_drafts_ignore_what_stands_beside_a_reference():
    schema = {"$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": INTEGER}}
    assert not passes(constraint(schema | {"$schema": DRAFT_2019}), "2")
    assert passes(old := constraint(schema | {"$schema": DRAFT_7}), "2")
    assert old.warnings == ["'maximum' at # is ignored beside $ref in its draft"]


def test_a_near_miss_is_ignored_with_a_warning():
    made = constraint({"items": {"maxlength": 1, "javaType": "A", "readonly": True}, "requird": []})
    assert passes(made, '["abc"]')
    assert made.warnings == [
        "'maxlength' at #/items is ignored: did you mean 'maxLength'?",
        "'requird' at # is ignored: did you mean 'required'?",
    ]


def test_patterns_in_other_languages_spellings():
    made = constraint({"pattern": r"(?i)^(?P<a>[\w-.]{,2})\:\Z"})
    assert passes(made, '"A.:"')
    assert passes(constraint({"pattern": r"^*[\ud800-\udbff][\udc00-\udfff]|a"}), '"a"')


def test_large_and_tangled_schemas():
    wide = {"type": "object", "properties": {f"p{n}": INTEGER for n in range(3000)}}
    assert feed(constraint(wide), '{"p2999": 2}')
    assert passes(constraint({"oneOf": [{"const": n} for n in range(1500)]}), "7")
    doubling = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    assert passes(constraint({"$ref": "#/$defs/0", "$defs": doubling | {"40": INTEGER}}), "1")
    assert passes(constraint({"$ref": "#/schemas/default", "schemas": {"default": INTEGER}}), "1")


def test_every_day_that_exists_and_no_other():
    for year, month, day in product(
        (1900, 2000, 2023, 2024), range(14), (0, 1, 28, 29, 30, 31, 32)
    ):
        try:
            exists = bool(date(year, month, day))
        except ValueError:
            exists = False
        text = f'"{year}-{month:02}-{day:02}T23:59:59Z"'
        assert passes(constraint({"format": "date-time"}), text) == exists, text


@pytest.mark.parametrize(
    ("whitespace", "good", "bad"),
    [
        ("spaced", "[1, 2,{}]", "[ 1]"),
        ("flexible", '[\n 1 ,\t{ "a" : 7 } ]', " []"),
        ("compact", "[1,2]", "[1, 2]"),
    ],
)
def test_whitespace(whitespace, good, bad):
    schema = {"items": {"additionalProperties": INTEGER | {"multipleOf": 7}}}
    assert passes(constraint(schema, whitespace), good)
    assert not passes(constraint(schema, whitespace), bad)


def test_a_quote_is_a_span_of_its_source():
    schema = record(said={"type": "string", "x-quote": 'He said "no",\nthen left'})
    for said, good in [('"no",\nthen', True), ("He left", False), ("", False)]:
        assert passes(constraint(schema), dumps({"said": said})) == good


# Numbers.

BOUNDS = [None, -12, -0.25, 0, 0.05, 0.5, 1, 10.5, 100]
PROBES = [
    *map(str, [*range(-15, 16), 21, 98, 99, 100, 101, 105, 1000, 1001]),
    *(str(n / 100) for n in [*range(-30, 65, 5), 1, 4, 6, 49, 51, 99, 101, 150, 1049, 1050, 1051]),
    *("0.50", "0.500001", "0.049999", "100.0", "100.001", "-12.0", "-12.01", "0.00", "9.9", "2.5"),
]


def is_within(number, schema):
    rules = {
        "minimum": lambda bound: number >= bound,
        "maximum": lambda bound: number <= bound,
        "exclusiveMinimum": lambda bound: number > bound,
        "exclusiveMaximum": lambda bound: number < bound,
        "multipleOf": lambda step: number % step == 0,
    }
    fits = all(rules[key](Fraction(str(schema[key]))) for key in rules.keys() & schema.keys())
    return fits and (schema["type"] == "number" or number.denominator == 1)


def numeric_schemas():
    for kind, low, high, lower, upper, step in product(
        ("integer", "number"),
        BOUNDS,
        BOUNDS,
        ("minimum", "exclusiveMinimum"),
        ("maximum", "exclusiveMaximum"),
        (None, None, 0.01, 0.25, 0.3, 1, 1.5, 5, 7, 100),
    ):
        keywords = {"type": kind, lower: low, upper: high, "multipleOf": step}
        yield {key: value for key, value in keywords.items() if value is not None}


def test_numeric_keywords_against_arithmetic():
    rng = random.Random(0)
    for schema in rng.sample(list(numeric_schemas()), 150):
        valid = [text for text in PROBES if is_within(Fraction(text), schema)]
        try:
            constraint(schema)
        except RuntimeError as error:
            assert "unsatisfiable" in str(error) and not valid, schema
            continue
        for text in PROBES:
            # A whole number need not be writable with a fraction of zeros.
            if text not in valid or not (Fraction(text).denominator == 1 and "." in text):
                assert passes(constraint(schema), text) == (text in valid), (schema, text)
        for _ in range(3):
            text, _ = generate(constraint(schema), at_random(rng, "0123456789.-e", 4))
            assert is_within(Fraction(text), schema), (schema, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, ["1e308", "-1.5E+300", "1e-999", "12e5"], ["1e999", "2e308", "11e308", "9" * 400]),
        ({"exclusiveMinimum": 0}, ["1e-05", "5e+20"], ["1e-999", "1e309", "0." + "0" * 400 + "1"]),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999"], ["0." + "9" * 17]),
        ({"minimum": 0, "maximum": 1}, ["1e-05"], ["8", "1e1"]),
        ({"minimum": 1e-6, "maximum": 0.1}, ["1e-06", "2.5e-05"], ["9e-07", "2e-1"]),
        ({"multipleOf": 7}, ["-14", "14.0"], ["15", "14.5"]),
        ({"maximum": 1.7976931348623157e308}, ["5", "1e300"], ["1e309"]),
    ],
)
def test_numbers_stay_finite_and_in_bounds_as_doubles(schema, good, bad):
    for text in good + bad:
        masks_alone = constraint({"type": "number"} | schema)
        masks_alone.checks()
        assert matches(masks_alone, text) == (text in good), text


# Going back.


def test_only_the_repeated_item_is_written_again_and_the_rest_streams():
    schema = record(name=STRING, tags={"items": STRING, "uniqueItems": True})
    bad, good = (dumps({"name": "Al", "tags": ["ab", last]}) for last in ("ab", "abc"))
    text, streamed = generate(constraint(schema), wanting(bad, good))
    assert text == good
    assert {b'{"name": "A', b'{"name": "Al", "tags": ["ab"'} <= {*streamed}


def test_a_tagged_union_streams_and_a_check_on_the_document_holds_it_all():
    wanted = dumps({"kind": "node", "of": []})
    assert generate(constraint(TREE), wanting(wanted))[1][-1].startswith(b'{"kind": "node", "of"')
    schema = TREE | {"not": {"minProperties": 3}}
    assert generate(constraint(schema), wanting(wanted)) == (
        wanted,
        [b""] * len(generate(constraint(TREE), wanting(wanted))[1]),
    )


def test_an_array_ends_when_its_unique_items_run_out():
    schema = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}
    text, _ = generate(
        constraint(schema, "compact"), wanting("[true,false,true]", "[true,false,false]")
    )
    assert text == "[true,false]"


def test_a_key_is_not_written_twice():
    text, _ = generate(constraint({}), wanting('{"a": 1, "a": 2}', '{"a": 1, "ab": 2}'))
    assert text == '{"a": 1, "ab": 2}'


def test_retries_run_out_with_the_path_and_the_keyword():
    schema = record(n={"type": "integer", "not": {"multipleOf": 1}})
    with pytest.raises(RuntimeError, match=r"retries: /n fails 'not'"):
        generate(constraint(schema), at_random(random.Random(0), "}12345", 0))


def test_the_finished_document_is_validated_whatever_the_grammar_allowed():
    check = constraint(record(a=INTEGER)).checks()[-1]
    with pytest.raises(RuntimeError, match="finished JSON is not valid: /a fails 'type'"):
        check.inspect(b'{"a": null}', final=True)


def test_a_constraint_goes_on_in_a_second_generation():
    made = constraint({"items": INTEGER, "uniqueItems": True}, "compact")
    assert feed(made, "[1,")
    assert generate(made, wanting("1]", "2]"))[0] != "1]"


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1)

    def some(options):
        return rng.sample(options, rng.randint(1, 2))

    leaves = {
        "type": lambda: some(["string", "integer", "number", "array", "object", "null", "boolean"]),
        "enum": lambda: some([1, 2.5, "a", "", None, True, [1], {"a": 1}]),
        "minimum": lambda: rng.choice([0, 1.5]),
        "exclusiveMaximum": lambda: rng.choice([2, 20]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]*$", "^(?!a).", "(.)\\1"]),
        "required": lambda: some(["a", "b"]),
        "dependentRequired": lambda: {"a": ["b"]},
        "uniqueItems": lambda: True,
    }
    for end, of in product(("min", "max"), ("Length", "Items", "Properties", "Contains")):
        leaves[end + of] = lambda: rng.randint(0, 2)
    nested = dict.fromkeys(["not", "if", "then", "else", "items", "contains", "propertyNames"], sub)
    nested |= dict.fromkeys(
        ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"], sub
    )
    nested |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [sub(), sub()])
    for keyword in ("properties", "patternProperties", "dependentSchemas"):
        nested[keyword] = lambda: {name: sub() for name in some(["a", "b"])}
    makers = leaves | nested if depth else leaves
    keywords = rng.sample(list(makers), rng.randint(0, 3)) + ["type"] * rng.randint(0, 1)
    if "if" in keywords:
        keywords += ["then", "else"]
    return {keyword: makers[keyword]() for keyword in keywords}


# No object has two keys, as their order would matter.
VALUES = [
    *(None, True, 0, 1, 2, 3, 6, -4, 1.5, 2.5, 21, "", "a", "b", "aa", "ab", "cab", [], {}),
    *([1], ["a"], [1, 1], [2, "b"], [None, [], 3], {"a": 1}, {"b": "a"}, {"ab": [2]}, {"c": {}}),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas(seed):
    rng, finished = random.Random(seed), 0
    for _ in range(60):
        schema = random_schema(rng, 2)
        judge = jsonschema.Draft202012Validator(schema)
        try:
            constraint(schema)
        except RuntimeError as error:
            assert "unsatisfiable" in str(error) and not any(map(judge.is_valid, VALUES)), schema
            continue
        for value in VALUES:
            assert passes(constraint(schema), dumps(value)) == judge.is_valid(value), (
                schema,
                value,
            )
        for _ in range(4):
            try:
                text, _ = generate(constraint(schema), at_random(rng, '"]}[{,:ab123nt'), 80)
            except RuntimeError as error:
                # Only a check may give up. The masks have no dead ends.
                assert any(word in str(error) for word in (" fails ", "twice")), schema
                assert "finished JSON" not in str(error), schema
                continue
            finished += text is not None
            assert text is None or judge.is_valid(json.loads(text)), (schema, text)
    assert finished > 150


# Refusals.


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (False, "unsatisfiable"),
        (
            record(a=record(b=INTEGER | {"minimum": 3, "maximum": 2})),
            "at /a/b is valid under type, min",
        ),
        (record(next={"$ref": "#"}), "/next must nest without end"),
        (
            {"items": {"$ref": "https://schemas.invalid/a.json"}},
            "at #/items/$ref is to another document",
        ),
        ({"items": {"$ref": "#/$defs/a"}}, "'#/$defs/a' at #/items/$ref leads nowhere"),
        ({"properties": {"a": {"pattern": "(a"}}}, "at #/properties/a/pattern: unclosed group"),
        ({"properties": {"a": {"type": "text"}}}, "at #/properties/a/type"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"minItems": -1}}}, "at #/$defs/a/minItems"),
        ({"properties": {"a": {"required": True}}}, "#/properties/a/required must be an array"),
        ({"items": 3}, "#/items must be an object or a boolean"),
        ({"multipleOf": 0}, "at #/multipleOf"),
        ('{"maximum": 1e999}', "not JSON"),
        ({"prefixItems": [{}] * 20_000}, "limit of 12000 subschemas"),
        ({"type": "array", "prefixItems": [INTEGER] * 2500}, "deeper than the limit of 2400"),
        ({"description": "x" * 3_000_000}, "longer than the limit"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_path_and_the_cause(schema, cause):
    with pytest.raises(RuntimeError, match="bad JSON Schema") as refusal:
        constraint(schema)
    assert cause in str(refusal.value)

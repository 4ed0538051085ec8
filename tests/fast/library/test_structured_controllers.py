"""The controllers `json`, `quote` and `grammar`, on a scripted model."""

import json
from pathlib import Path

import pytest

from pyaici import testing

CONTROLLERS = Path(__file__).parents[3] / "controllers"
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "pets": {"type": "array"}},
    "required": ["name", "pets"],
    "additionalProperties": False,
}


def run(name, arg, script=None, **options):
    program = CONTROLLERS / f"{name}.py"
    return testing.run(
        program, arg=json.dumps(arg), prompt=">", script=script, openai=True, **options
    )


def saying(*texts):
    """A model that moves on to its next text each time that it is rewound."""
    left, longest = list(texts), 0

    def logits(tokens):
        nonlocal longest
        if len(tokens) < longest and len(left) > 1:
            del left[0]
        longest = len(tokens)
        wanted = [*f">{left[0]}".encode(), 256][len(tokens)]
        return [100.0 * (token == wanted) for token in range(258)]

    return logits


def test_json_samples_only_what_the_schema_leaves_open():
    text = '{"name": "Al", "pets": []}'
    result = run("json", {"schema": PERSON, "whitespace": "spaced"}, text)
    assert result.reply == text
    assert result.result == {"value": json.loads(text), "retries": {}}
    assert result.usage.steps < len(text) / 2


def test_json_retries_only_the_field_that_fails():
    bad = '{"name": "A, \\"l]", "pets": ["cat", "none", 1]}'
    good = bad.replace("none", "dog")
    arg = {"schema": PERSON, "checks": {"/pets/*": "(?!none).*", "/name": "A.*"}}
    result = run("json", arg, saying(bad, good))
    assert result.reply == good
    assert result.result == {"value": json.loads(good), "retries": {"/pets/*": 1}}
    assert max(fork.backtrack for step in result.trace for fork in step.forks) == len(', "none"')


def test_json_goes_back_for_the_schema_too():
    schema = {"type": "array", "uniqueItems": True, "items": {"format": "email"}, "maxitems": 2}
    bad, good = '["a@b.c", "a@b.c"]', '["a@b.c", "d@b.c"]'
    result = run("json", {"schema": schema}, saying(bad, good))
    assert (result.reply, result.result["value"]) == (good, json.loads(good))
    assert result.warnings == ["'maxitems' at # is ignored: did you mean 'maxItems'?"]


def test_json_writes_only_finite_numbers():
    result = run("json", {"schema": {"type": "number"}}, "1e999")
    assert (result.reply, result.result["value"]) == ("1e99", 1e99)


def test_sql_is_prepared_in_the_sandbox():
    arg = {"name": "sql", "tables": {"a": ["x"], "b": ["y"]}}
    result = run("grammar", arg, saying("SELECT y FROM a;", "SELECT x FROM a;"))
    assert result.reply == "SELECT x FROM a;"


def test_json_gives_up_on_a_field():
    arg = {"schema": PERSON, "checks": {"/name": "Bo"}, "max_retries": 2}
    result = run("json", arg, '{"name": "Al", "pets": []}', seed=0)
    assert "/name still fails its check: '" in result.forks[0].error
    assert result.reply in ("", '{"name": ')  # what was streamed is what no retry could change


@pytest.mark.parametrize("path", ["/nmae", "/names", "/name/first", "/pets/0"])
def test_json_refuses_a_check_that_could_never_apply(path):
    result = run("json", {"schema": PERSON, "checks": {path: ".*"}})
    assert f"the schema has no field {path}" in result.forks[0].error


def test_json_takes_a_check_that_only_a_reference_or_an_open_object_explains():
    fields = {"a/b": {"$ref": "#/$defs/any"}, "c": {"type": "object"}}
    schema = {"type": "object", "properties": fields, "$defs": {"any": {}}}
    result = run("json", {"schema": schema, "checks": {"/a~1b/x": ".*", "/c/y": ".*"}}, "{}")
    assert result.reply == "{}"


def test_quotes_come_with_their_offsets():
    source = 'Café start: art is "long", life is short'
    script = '"art"\n"is "long", life"'
    result = run("quote", {"source": source, "max_quotes": 3}, script)
    assert result.reply == script
    assert result.result["quotes"] == [
        {"text": "art", "start": 12, "end": 15},
        {"text": 'is "long", life', "start": 16, "end": 31},
    ]


def test_a_misquote_is_impossible():
    result = run("quote", {"source": "One is odd. Two is even.", "split": "sentence"}, '"Two is o')
    assert result.result["quotes"] == [{"text": "Two is even.", "start": 12, "end": 24}]


@pytest.mark.parametrize(
    ("arg", "text"),
    [
        ({"name": "sql"}, "SELECT a FROM b;"),
        ({"name": "sql", "tables": {"b": ["a"]}}, "SELECT a FROM b;"),
        ({"name": "python"}, "def f(x):\n    return x\n"),
        ({"gbnf": 'root ::= "a"+ "b"'}, "aab"),
        ({"name": "c"}, "int main(void) { return 0; }"),
        ({"name": "xml", "elements": ["cat"]}, "<cat>Tom</cat>"),
        ({"lark": 'start: "a"+ "b"'}, "aab"),
        ({"yacc": '%%\ns : "b" | "a" s ;'}, "aab"),
    ],
)
def test_grammar(arg, text):
    result = run("grammar", arg, text)
    assert (result.reply, result.result) == (text, {"text": text})


@pytest.mark.parametrize(
    ("name", "arg", "cause"),
    [
        ("json", {}, "missing required field `schema`"),
        ("json", {"schema": {"not": {}}}, "unsatisfiable"),
        ("json", {"schema": {}, "checks": {"/a": "("}}, "the check for /a is not a regex"),
        ("quote", {"source": " "}, "$.source"),
        ("quote", {"source": "a", "split": "line"}, "$.split"),
        ("grammar", {}, "exactly one of"),
        ("grammar", {"name": "c", "tables": {}}, "only for the grammar `sql`"),
        ("grammar", {"name": "sql", "tables": {"t": ["a", "A"]}}, "bad table 't': duplicate"),
        ("grammar", {"name": "cobol"}, "no bundled grammar 'cobol'"),
        ("grammar", {"name": "xml", "elements": ['a"']}, "not an XML element name"),
        ("grammar", {"lark": "start: missing"}, 'unknown name: "missing"'),
    ],
)
def test_a_bad_argument_is_named(name, arg, cause):
    assert cause in run(name, arg).forks[0].error


def test_the_example_in_the_manual():
    page = (CONTROLLERS.parent / "docs/reference/constraints.md").read_text(encoding="utf-8")
    program = page.split("```python")[1].split("```")[0]
    text = 'Order AB-1234: ["jam", "tea"]'
    assert testing.run(program, script=text).reply == text


def test_json_ends_a_list_whose_items_have_run_out():
    items = {"type": "string", "pattern": "^[ab]$"}
    schema = {"type": "array", "items": items, "uniqueItems": True}

    def script(tokens):
        """It would rather go on than end."""
        liked = dict(zip(b'],"ba[', (20.0, 60.0, 70.0, 80.0, 81.0, 90.0), strict=True))
        return [liked.get(token, 0.0) for token in range(258)]

    assert run("json", {"schema": schema}, script, max_tokens=60).result["value"] == ["a", "b"]


@pytest.mark.parametrize(
    ("schema", "wanted", "value"),
    [
        ({"type": "string", "maxLength": 4}, r'"K\u00f6ln"', "Köln"),
        (
            {"properties": {"a": {}, "b": {}}},
            '{\n  "b": [\n    1\n  ],\n  "a": 2\n}',
            {"b": [1], "a": 2},
        ),
        ({"type": "number"}, "0." + "3" * 500, 1 / 3),
    ],
    ids=["escape", "layout and order", "endless number"],
)
def test_json_and_a_request_s_format_write_the_value_that_is_meant(schema, wanted, value):
    assert run("json", {"schema": schema}, wanted).result["value"] == value
    wrapped = {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}
    result = run("ban_phrases", {"phrases": ["zqxj"]}, wanted, response_format=wrapped)
    assert json.loads(result.reply) == value

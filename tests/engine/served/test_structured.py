"""The controllers `json`, `quote` and `grammar`, through the OpenAI client."""

import json
import re
import sqlite3
from contextlib import closing

import jsonschema
import openai
import pytest


def create(server, controller, arg, question, **options):
    return server.openai.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": question}],
        max_tokens=48,
        temperature=0,
        seed=0,
        timeout=120,
        extra_body={"vllm_xargs": {"controller": controller, "controller_arg": json.dumps(arg)}},
        **options,
    )


def reply(server, controller, arg, question):
    completion = create(server, controller, arg, question)
    assert completion.choices[0].finish_reason == "stop"
    return completion.choices[0].message.content


def test_json(server):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 12}, "large": {"type": "boolean"}},
        "required": ["city", "large"],
        "additionalProperties": False,
    }
    jsonschema.validate(
        json.loads(reply(server, "json", {"schema": schema}, "Name a city.")), schema
    )


def test_json_retries_a_field(server):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 1}
    for wanted in (1, 2):  # the first try is the same for both, so one of them is a retry
        arg = {"schema": schema, "checks": {"/*": str(wanted)}}
        arg |= {"max_retries": 60, "retry_temperature": 2}
        assert json.loads(reply(server, "json", arg, "Pick a number.")) == [wanted]


def test_a_rewind_makes_items_unique_and_the_stream_never_shows_it(server):
    items = {
        "type": "array",
        "items": {"enum": ["cat", "dog", "cow"]},
        "minItems": 3,
        "maxItems": 3,
    }
    question = 'Repeat this exactly: ["cat", "cat", "cat"]'
    assert len(set(json.loads(reply(server, "json", {"schema": items}, question)))) < 3
    arg = {"schema": items | {"uniqueItems": True}}
    chunks = create(server, "json", arg, question, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert sorted(json.loads(streamed)) == ["cat", "cow", "dog"]


def test_logic_formats_and_look_around(server):
    fields = {
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": r"^(?!0)(\d)\1$"},
        "n": {"type": "integer", "minimum": 1, "maximum": 9, "not": {"multipleOf": 2}},
    }
    schema = {"properties": fields, "required": list(fields), "unevaluatedProperties": False}
    schema |= {"type": "object"}
    question = 'Repeat this exactly: {"day": "2025-02-29", "code": "12", "n": 4}'
    value = json.loads(reply(server, "json", {"schema": schema}, question))
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def test_a_schema_that_cannot_be_met_is_an_error(server):
    with pytest.raises(openai.APIError, match="never fetched"):
        reply(server, "json", {"schema": {"$ref": "other.json"}}, "Hello")
    even_and_odd = {"enum": [[2], [4]], "items": {"not": {"multipleOf": 2}}}
    with pytest.raises(openai.APIError, match="unsatisfiable"):
        reply(server, "json", {"schema": even_and_odd}, "Hello")


def test_sql_runs_on_the_real_tables(server):
    arg = {"name": "sql", "tables": {"pets": ["name", "age"], "owners": ["id"]}}
    query = reply(server, "grammar", arg, "Repeat this exactly: SELECT id FROM pets;")
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("CREATE TABLE pets (name, age); CREATE TABLE owners (id)")
        assert database.execute(query).description


def test_quote(server):
    sentences = ["The sky is blue.", "Grass is green."]
    source = " ".join(sentences)
    text = reply(server, "quote", {"source": source, "split": "sentence"}, f"{source} And grass?")
    assert text in [f'"{span}"' for span in [*sentences, source]]


@pytest.mark.parametrize(
    "arg",
    [
        {"gbnf": 'root ::= [0-9] " " ("cats" | "dogs")'},
        {"lark": 'start: /[0-9]/ " " ("cats" | "dogs")'},
        {"yacc": '%%\ns : "/[0-9]/" " cats" ;'},
    ],
)
def test_grammar(server, arg):
    assert re.fullmatch(r"\d (cats|dogs)", reply(server, "grammar", arg, "How many pets?"))

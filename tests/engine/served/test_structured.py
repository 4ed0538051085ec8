"""The controllers `json`, `quote` and `grammar`, through the OpenAI client."""

import json
import re

import jsonschema
import pytest


def reply(server, controller, arg, question):
    completion = server.openai.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": question}],
        max_tokens=48,
        temperature=0,
        seed=0,
        timeout=120,
        extra_body={"vllm_xargs": {"controller": controller, "controller_arg": json.dumps(arg)}},
    )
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


def test_quote(server):
    sentences = ["The sky is blue.", "Grass is green."]
    source = " ".join(sentences)
    text = reply(server, "quote", {"source": source, "split": "sentence"}, f"{source} And grass?")
    assert text in [f'"{span}"' for span in [*sentences, source]]


@pytest.mark.parametrize(
    "arg",
    [{"lark": 'start: /[0-9]/ " " ("cats" | "dogs")'}, {"yacc": '%%\ns : "/[0-9]/" " cats" ;'}],
)
def test_grammar(server, arg):
    assert re.fullmatch(r"\d (cats|dogs)", reply(server, "grammar", arg, "How many pets?"))

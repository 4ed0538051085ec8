"""Drafts on a real server, through the official client. The reference is a plain request."""

import json
import runpy
from pathlib import Path

import openai
import pytest

CODE = "".join(
    f"def {name}(a, b):\n    return a {sign} b\n\n" for name, sign in zip("fgh", "+-*", strict=True)
)
COPY = [{"role": "user", "content": f"Repeat this code:\n\n{CODE}"}]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}


def chat(server, messages=COPY, **fields):
    fields = {"temperature": 0, "max_tokens": 40, **fields}
    return server.openai.chat.completions.create(model=server.model, messages=messages, **fields)


def predicting(text):
    return {"prediction": {"type": "content", "content": text}}


@pytest.fixture(scope="module")
def stock(server):
    return chat(server)


@pytest.mark.parametrize("kind", ["right", "changed", "wrong"])
def test_a_prediction_changes_nothing_but_the_passes(server, stock, kind):
    text = stock.choices[0].message.content
    changed = f"{text[:20]} a new part {text[20:50]}{text[60:]}"
    guess = {"right": text, "changed": changed, "wrong": "0123456789 " * 100_000}[kind]
    reply = chat(server, **predicting(guess))
    assert reply.choices[0].message.content == text
    assert reply.usage.completion_tokens == (count := stock.usage.completion_tokens)
    details = reply.usage.completion_tokens_details
    kept, lost = details.accepted_prediction_tokens, details.rejected_prediction_tokens
    if kind == "wrong":
        assert kept == 0 and lost < count
    else:
        assert kept > count / 3 and (lost > 0 or kind == "right")


def test_a_streamed_prediction_reports_its_usage(server, stock):
    text = stock.choices[0].message.content
    parts = [{"type": "text", "text": text[:30]}, {"type": "text", "text": text[30:]}]
    *chunks, last = chat(
        server, stream=True, stream_options={"include_usage": True}, **predicting(parts)
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert last.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_a_prediction_past_the_limit_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="prediction"):
        chat(server, **predicting("x" * ((4 << 20) + 1)))


@pytest.mark.parametrize("extra", [{"logprob_token_ids": [1]}, {"repetition_penalty": 1e-31}])
def test_a_refusal_names_the_prediction(server, extra):
    with pytest.raises(openai.BadRequestError, match="a prediction"):
        chat(server, logprobs=True, extra_body=extra, timeout=60, **predicting("a"))


def test_a_schema_is_drafted_by_default(server):
    messages = [{"role": "user", "content": "Tom Becker is 52. Give his name and age as JSON."}]
    response_format = {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}
    text = chat(server, messages, response_format=response_format).choices[0].message.content
    run = server.client.run(
        "json", json.dumps({"schema": PERSON}), messages=messages, max_tokens=40
    )
    assert run.forks[0].text == text
    assert run.usage.accepted > run.usage.steps


def test_the_demo_ends_with_the_same_reply_on_both_sides(server, monkeypatch, capsys):
    monkeypatch.setenv("AICI_API_BASE", server.url)
    monkeypatch.setenv("AICI_API_KEY", server.api_key)
    assert (
        runpy.run_path(str(Path(__file__).parents[3] / "examples/beside_stock.py"))["main"]() == 0
    )
    assert capsys.readouterr().out.count("Tom Becker") == 2

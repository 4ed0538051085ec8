"""Requests that the tests of stacks share."""

import json

from tests.engine.serving import main_of

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def program(body):
    return {"name": "pyctrl", "arg": main_of(body)}


def ban(*phrases):
    return {"name": "ban-phrases", "arg": {"phrases": phrases}}


def xargs(*stack):
    return {"vllm_xargs": {"controllers": json.dumps(stack)}} if stack else {}


def post(server, route, *stack, **body):
    body = {"model": server.model, "temperature": 0, "max_tokens": 12, **xargs(*stack), **body}
    if route != "completions":
        body.setdefault("messages", QUESTION)
    return server.http.post(f"/v1/{route}", json=body)


def chat(server, *stack, **body):
    response = post(server, "chat/completions", *stack, **body)
    assert response.status_code == 200, response.text
    return response.json()


def choice(server, *stack, **body):
    return chat(server, *stack, **body)["choices"][0]


def events(response):
    assert response.status_code == 200, response.text
    lines = (line[6:] for line in response.text.split("\n") if line.startswith("data: {"))
    return [json.loads(line) for line in lines]


def streamed(server, *stack, **body):
    """The choice of each chunk."""
    chunks = events(post(server, "chat/completions", *stack, stream=True, **body))
    assert all("choices" in chunk for chunk in chunks), chunks[-1]
    return [chunk["choices"][0] for chunk in chunks]


def text_of(choices):
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def refusal(server, *stack, status=400, **body):
    response = post(server, "chat/completions", *stack, **body)
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]

"""`watch`, `conversation` and `count` on the real engine, by each route."""

import json

import pytest

from tests.engine.serving import eventually, main_of

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Read a file", "parameters": SCHEMA}
ASKED = {"role": "user", "content": [{"type": "text", "text": "Read it."}]}
ARGUMENTS = '{"path": "a.py"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
CHAT = {
    "messages": [
        ASKED,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "pass"},
    ],
    "tools": [{"type": "function", "function": READ}],
}
USE = {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a.py"}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": "pass"}
BODIES = {
    "/v1/run": CHAT | {"stream": False},
    "/v1/chat/completions": CHAT | {"tool_choice": "none"},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Read it."}]},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "pass"},
        ],
        "tools": [{"type": "function", **READ}],
        "tool_choice": "none",
    },
    "/v1/messages": {
        "messages": [
            ASKED,
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [RESULT]},
        ],
        "tools": [{"name": "read", "input_schema": SCHEMA}],
        "tool_choice": {"type": "none"},
        "max_tokens": 9,
    },
}
ECHO = main_of("""
chat = aici.conversation()
aici.set_result([chat.messages, chat.tools])
await aici.FixedTokens("ok")
""")


def post(server, route, program, body):
    fields = {"controller": "pyctrl", "controller_arg": program}
    fields = fields if route == "/v1/run" else {"vllm_xargs": fields}
    reply = server.http.post(route, json={"model": server.model, **body, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def result_of(reply):
    return reply.get("choices", [reply])[0].get("aici", reply)["result"]


@pytest.mark.parametrize("route", BODIES)
def test_the_conversation_has_one_form_whatever_the_route(server, route):
    (user, assistant, answer), (tool,) = result_of(post(server, route, ECHO, BODIES[route]))
    assert "Read it." in json.dumps(user["content"]) and user["role"] == "user"
    assert assistant["tool_calls"][0]["function"] == CALL["function"]
    assert (answer["role"], answer["tool_call_id"], answer["content"]) == ("tool", "c1", "pass")
    assert (tool["function"]["name"], tool["function"]["parameters"]) == ("read", SCHEMA)


def test_a_response_has_the_turns_that_it_goes_on_from(server):
    first = post(server, "/v1/responses", ECHO, {"input": "One", "store": True})
    body = {"input": "Two", "previous_response_id": first["id"]}
    messages, _ = result_of(post(server, "/v1/responses", ECHO, body))
    assert [message["content"] for message in messages] == ["One", "ok", "Two"]


def test_a_watch_changes_only_what_it_finds_fault_with(server):
    def streamed(verdict=None, max_tokens=16, prompt="The capital of France is"):
        program = main_of(f"""
with aici.watch(lambda reply: {verdict}, on=["line", "thought", "call", "end"]):
    await aici.rest()
""")
        xargs = {"controller": "pyctrl", "controller_arg": program} if verdict else {}
        chunks = server.openai.completions.create(
            model=server.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            extra_body={"vllm_xargs": xargs},
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    stock = streamed()
    assert stock.startswith(" Paris") and streamed("None") == stock
    assert streamed("aici.Replace(reply.unseen.replace('Paris', 'X'))").startswith(" X")
    retry = "aici.Retry(insert=' Lyon') if reply.text.startswith(' Paris') else None"
    lyon = streamed(retry, max_tokens=8)
    assert lyon.startswith(" Lyon") and len(lyon) > len(" Lyon")
    assert streamed(prompt="The capital of France is Lyon").startswith(lyon.removeprefix(" Lyon"))


def test_a_count_reaches_the_metrics(server):
    def counted():
        return server.metric("vllm:aici_events_total")

    before = counted()
    server.run(main_of("aici.count('seen', 3)"), prompt="x")
    eventually(lambda: counted() == before + 3)

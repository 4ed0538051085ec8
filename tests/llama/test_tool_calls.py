"""Tool calls on `aici serve`. The model is too small to make them, so a controller does."""

import json

import openai
import pytest

from tests.call_examples import CALLS, TOOLS, reply
from tests.engine.serving import main_of
from tests.llama.serving import serve

ASKING = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module", params=["hermes", "qwen3_coder"])
def served(request, smollm, tmp_path_factory):
    flags = "--ctx-size", 1024, "--tool-call-parser", request.param
    with serve(tmp_path_factory.mktemp("llama"), smollm, *flags) as server:
        yield server, request.param


def ask(server, text=None, **options):
    if text is not None:
        program = main_of(f"for char in {text!r}:\n    await aici.FixedTokens(char)")
        options["extra_body"] = {"vllm_xargs": {"controller": "pyctrl", "controller_arg": program}}
    options = {"tools": TOOLS, "messages": ASKING, "max_tokens": 500, "temperature": 0, **options}
    return server.openai.chat.completions.create(model=server.model, **options)


def parsed(calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls or ()]


def test_calls_whole_and_streamed(served):
    server, parser = served
    (whole,) = ask(server, reply(parser)).choices
    assert (whole.message.content.strip(), whole.finish_reason) == ("Let me see.", "tool_calls")
    assert parsed(whole.message.tool_calls) == CALLS

    deltas = [chunk.choices[0].delta for chunk in ask(server, reply(parser), stream=True)]
    assert "".join(delta.content or "" for delta in deltas).strip() == "Let me see."
    assert [call for delta in deltas for call in parsed(delta.tool_calls)] == CALLS

    answer = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "rain"}
    assert ask(server, "So.", messages=[*ASKING, whole.message, answer]).choices[0].message.content


def test_what_is_no_call_stays_text(served):
    server, parser = served
    (cut,) = ask(server, reply(parser), max_tokens=40).choices
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert "<tool_call>" in cut.message.content and reply(parser).startswith(cut.message.content)
    assert ask(server, reply(parser), tool_choice="none").choices[0].message.content == reply(
        parser
    )
    (first,) = ask(server, reply(parser), parallel_tool_calls=False).choices
    assert parsed(first.message.tool_calls) == CALLS[:1]


def test_a_strict_tool_gets_a_call_that_fits(served):
    server, parser = served
    city = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    function = {"name": "weather", "parameters": {**city, "additionalProperties": False}}
    wrong, right = ([("weather", {"city": name})] for name in ("Rome", "Paris"))
    echo = f"Repeat this exactly:\n{reply(parser, wrong, text='')}"

    def choice(strict, **options):
        tools = [{"type": "function", "function": {**function, "strict": strict}}]
        messages = [{"role": "user", "content": echo}]
        return ask(server, tools=tools, messages=messages, max_tokens=60, **options).choices[0]

    assert parsed(choice(False).message.tool_calls) == wrong
    assert "Rome" in choice(True, tool_choice="none").message.content
    held = choice(True)
    assert (parsed(held.message.tool_calls), held.aici["results"]) == (right, [])
    own = {
        "controller": "pyctrl",
        "controller_arg": main_of("await aici.rest()\naici.set_result(7)"),
    }
    held = choice(True, extra_body={"vllm_xargs": own})
    assert (parsed(held.message.tool_calls), held.aici["results"]) == (right, [7])


def test_a_required_call(served):
    server, _ = served
    (choice,) = ask(server, tool_choice={"type": "function", "function": {"name": "now"}}).choices
    assert parsed(choice.message.tool_calls) == [("now", {})]
    with pytest.raises(openai.BadRequestError, match="no such function"):
        ask(server, tool_choice={"type": "function", "function": {"name": "then"}})
    with pytest.raises(openai.BadRequestError, match=r"function\.name"):
        ask(server, tools=[{"type": "function"}])

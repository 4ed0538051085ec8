"""What OpenAI clients send works beside a controller. The same request without one is the judge."""

import json
import re

import jsonschema
import pytest

from tests.engine.stacks.asking import (
    CITY,
    CITY_FORMAT,
    ban,
    chat,
    choice,
    post,
    program,
    refusal,
    streamed,
    text_of,
)

REST, SPLICED = program("await aici.rest()"), program("await aici.rest(fast_forward=True)")
TAG = {"begin": "<city>", "schema": CITY, "end": "</city>"}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("locate", "weather")
]


def seen(reply):
    (first,) = reply["choices"]
    return first["message"]["content"], first["finish_reason"], reply["usage"]["completion_tokens"]


def test_a_thinking_budget(server):
    options = {"prompt": "Count to ten.\n<think>\nOne, two,", "thinking_token_budget": 6}
    plain, ours = (post(server, "completions", *s, **options).json() for s in ([], [REST]))
    assert "</think>" in plain["choices"][0]["text"]
    assert ours["choices"][0]["text"] == plain["choices"][0]["text"]


@pytest.mark.parametrize(
    "options, is_valid",
    [
        ({"response_format": CITY_FORMAT}, lambda text: json.loads(text).keys() == {"city", "big"}),
        (
            {"response_format": {"type": "json_object"}, "max_tokens": 6},
            lambda text: text[0] == "{",
        ),
        ({"structured_outputs": {"regex": r"It is \w{5}é"}}, re.compile(r"It is \w{5}é").fullmatch),
        ({"structured_outputs": {"choice": ["Rome", "Paris!"]}}, {"Rome", "Paris!"}.__contains__),
        (
            {"structured_outputs": {"grammar": 'root ::= "City: " ("Oslo" | "Lyon")'}},
            re.compile("City: (Oslo|Lyon)").fullmatch,
        ),
        (
            {"structured_outputs": {"grammar": 'start: "x=" /[0-9]{2}/'}},
            re.compile(r"x=\d\d").fullmatch,
        ),
        (
            {
                "response_format": {
                    "type": "structural_tag",
                    "structures": [TAG],
                    "triggers": ["<ci"],
                },
                "max_tokens": 4,
            },
            bool,
        ),
    ],
    ids=["schema", "object", "regex", "choice", "gbnf", "lark", "tag"],
)
def test_a_format_gives_stocks_reply_or_has_its_forced_text_spliced(server, options, is_valid):
    options = {"max_tokens": 30, **options}
    assert seen(chat(server, REST, **options)) == seen(chat(server, **options))
    assert is_valid(choice(server, SPLICED, **options)["message"]["content"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_forced_tool_call_goes_through_the_parser(server, named, stream):
    tool_choice = {"type": "function", "function": {"name": "weather"}} if named else "required"
    options = {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    if stream:
        chunks = streamed(server, ban("Paris"), max_tokens=80, **options)
        parts = [call["function"] for c in chunks for call in c["delta"].get("tool_calls", ())]
        name, arguments = (
            "".join(p.get(key) or "" for p in parts) for key in ("name", "arguments")
        )
    else:
        (call,) = choice(server, ban("Paris"), max_tokens=80, **options)["message"]["tool_calls"]
        name, arguments = call["function"]["name"], call["function"]["arguments"]
    assert name in (["weather"] if named else ["locate", "weather"])
    jsonschema.validate(json.loads(arguments), CITY)
    assert "Paris" not in arguments


def test_tools_that_the_model_may_call(server):
    assert seen(chat(server, REST, tools=TOOLS)) == seen(chat(server))  # its template shows none
    call = json.dumps({"name": "locate", "arguments": {"city": "Oslo", "big": False}})
    writer = program(f"await aici.FixedTokens({f'<tool_call>{call}</tool_call>'!r})")
    reply = choice(server, writer, tools=TOOLS, max_tokens=60)
    assert reply["finish_reason"] == "tool_calls"
    assert reply["message"]["tool_calls"][0]["function"]["name"] == "locate"
    assert "tool_choice" in refusal(
        server, writer, tools=TOOLS[1:], tool_choice="required", max_tokens=60
    )


@pytest.mark.parametrize(
    "entry, options, names",
    [
        (
            ban("Rome"),
            {"structured_outputs": {"choice": ["Rome"]}},
            ["ban-phrases", "response_format"],
        ),
        (
            REST,
            {"response_format": CITY_FORMAT, "allowed_token_ids": [504]},
            ["response_format", "allowed_token_ids"],
        ),
        (
            program("await aici.FixedTokens('in Paris')"),
            {"bad_words": [" Paris"]},
            ["pyctrl", "bad_words"],
        ),
    ],
    ids=["ban", "allowed", "forced"],
)
def test_a_conflict_is_an_error_that_names_both_sides(server, entry, options, names):
    message = refusal(server, entry, **options)
    assert all(name in message for name in names), message


def test_a_ban_with_no_near_hit_sends_a_chunk_for_each_token(server):
    options = {"max_tokens": 7, "return_token_ids": True}
    ours = streamed(server, ban("zebra"), **options)
    sizes = [len(chunk["token_ids"]) for chunk in ours if chunk.get("token_ids")]
    # vLLM itself joins two chunks whenever its API process falls a step behind.
    assert sum(sizes) == 7 and len(sizes) >= 6 and sizes[0] == 1
    assert text_of(ours) == text_of(streamed(server, **options))

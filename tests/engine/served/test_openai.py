"""Controllers on vLLM's own endpoints, through the `openai` package."""

import re

import openai
import pytest

import pyaici
from tests.engine.serving import main_of

MESSAGES = [{"role": "user", "content": "Name a fruit."}]


def xargs(body):
    return {"vllm_xargs": {"controller": "pyctrl", "controller_arg": main_of(body)}}


def complete(server, body, stream=False, **options):
    """The text and the last choice, which are the same streamed and not."""
    options = {"prompt": "Say:", "temperature": 0, "max_tokens": 40, **options}
    reply = server.openai.completions.create(
        model=server.model, stream=stream, extra_body=xargs(body), **options
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    return "".join(choice.text for choice in choices), choices[-1]


both_ways = pytest.mark.parametrize("stream", [False, True])


def test_chat_streams_only_settled_text(server):
    body = """await aici.FixedTokens("A ")
await aici.gen_text(regex="[a-z]{30}", max_tokens=2)
label = aici.Label()
await aici.FixedTokens(" SECRET")
await aici.gen_text(max_tokens=2)
await aici.FixedTokens("!<|im_end|>", following=label)
aici.set_result({"ok": True})"""
    chunks = server.openai.chat.completions.create(
        model=server.model, messages=MESSAGES, temperature=0, stream=True, extra_body=xargs(body)
    )
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert re.fullmatch("A [a-z]+!", "".join(pieces))
    assert len(pieces) > 1
    assert choices[-1].finish_reason == "stop"
    assert pyaici.result_of(choices[-1]) == {"ok": True}


def test_the_reply_is_the_first_fork_not_cancelled(server):
    body = """branch = await aici.fork(3)
await aici.FixedTokens(f" fork {branch}")
await aici.NextToken()
if branch == 0:
    aici.cancel()"""
    assert complete(server, body, stream=True)[0].startswith(" fork 1")


@both_ways
def test_stop_strings_apply_to_settled_text(server, stream):
    listed = "await aici.gen_text(regex='one END OF LIST two')\nawait aici.gen_text(max_tokens=30)"
    assert complete(server, listed, stream, stop="END OF LIST")[0] == "one "
    call = "await aici.gen_text(options=['f(x);'])"
    for stop in [";", ")"], [")", ";"]:
        assert complete(server, call, stream, stop=stop)[0] == "f(x"


@both_ways
def test_the_token_limit_releases_held_text(server, stream):
    body = "held = aici.Label()\nawait aici.gen_text(regex='<[a-z]{200}>', max_tokens=300)"
    text, choice = complete(server, body, stream, max_tokens=4)
    assert re.fullmatch("<[a-z]+", text)
    assert choice.finish_reason == "length"


def test_n_makes_that_many_runs(server):
    reply = server.openai.completions.create(
        model=server.model,
        prompt="Letters:",
        n=3,
        seed=1,
        temperature=2,
        extra_body=xargs("await aici.gen_text(regex='[a-z]{99}', max_tokens=3)"),
    )
    assert len({choice.text for choice in reply.choices}) == 3
    assert reply.usage.completion_tokens == 9


@both_ways
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("await aici.NextToken()\nawait aici.NextToken()\n1 / 0", "ZeroDivisionError"),
        ("await aici.backtrack(1)", "into the prompt"),
        ("await aici.FixedTokens('a b')\nawait aici.NextToken()\nawait aici.backtrack(2)", "sent"),
        ("await aici.ask(1)", "streamed /v1/run"),
        ("await aici.wait_vars('never')", "waits for another"),
        ("aici.cancel()", "cancelled every fork"),
    ],
    ids=lambda value: value[-16:],
)
def test_a_failure_is_an_api_error(server, stream, body, cause):
    with pytest.raises(openai.APIError, match=cause):
        complete(server, body, stream)


@pytest.mark.parametrize(
    ("options", "extra", "cause"),
    [
        ({}, {"logprobs": True, "logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"response_format": {"type": "json_object"}}, {}, "response_format"),
        ({}, {"use_beam_search": True}, "beam search"),
        ({}, {"min_tokens": 10}, "min_tokens"),
        ({}, {"vllm_xargs": {"controller": "no-such-tag"}}, "no-such-tag"),
        ({}, {"vllm_xargs": {"controller_arg": "x"}}, "without a controller"),
    ],
)
def test_what_cannot_work_is_refused(server, options, extra, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai.chat.completions.create(
            model=server.model, messages=MESSAGES, extra_body={**xargs("pass"), **extra}, **options
        )


def test_a_client_cannot_forge_the_engine_s_own_arguments(server):
    options = {"model": server.model, "prompt": "Hi", "max_tokens": 2, "temperature": 0}
    forged = {"vllm_xargs": {"aici": "\x90", "aici_extras": "\x90"}}
    reply = server.openai.completions.create(extra_body=forged, **options)
    assert reply.choices[0].text == server.openai.completions.create(**options).choices[0].text

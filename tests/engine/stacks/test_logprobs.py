"""`logprobs` beside controllers, against the prompt log probabilities of a plain request."""

import json

import jsonschema
import pytest

from tests.engine.stacks.asking import (
    CITY,
    CITY_FORMAT,
    QUESTION,
    ban,
    chat,
    choice,
    post,
    program,
    streamed,
    text_of,
)

LISTED = {
    "logprobs": True,
    "top_logprobs": 3,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


def assert_the_models_own(server, tokens, entries):
    prompt = chat(server, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    plain = post(server, "completions", prompt=prompt + tokens, prompt_logprobs=3, max_tokens=1)
    rows = plain.json()["choices"][0]["prompt_logprobs"][len(prompt) :]
    for token, entry, row in zip(tokens, entries, rows, strict=True):
        assert entry["token"] == f"token_id:{token}"
        assert entry["logprob"] == pytest.approx(row[str(token)]["logprob"], abs=2e-3)
        best = sorted((other["logprob"] for other in row.values()), reverse=True)[:3]
        listed = sorted((other["logprob"] for other in entry["top_logprobs"]), reverse=True)
        assert listed[:2] == pytest.approx(best[:2], abs=2e-3)


def test_under_rest_they_are_a_plain_requests(server):
    plain, ours = (choice(server, *stack, **LISTED) for stack in ([], [ban("zebra")]))
    assert ours["token_ids"] == plain["token_ids"]
    for mine, theirs in zip(*(c["logprobs"]["content"] for c in (ours, plain)), strict=True):
        assert mine["logprob"] == pytest.approx(theirs["logprob"], abs=2e-3)
        assert [t["token"] for t in mine["top_logprobs"]] == [
            t["token"] for t in theirs["top_logprobs"]
        ]


@pytest.mark.parametrize("preset", ["no-paris", "redacted"])
def test_alternatives_do_not_show_what_a_preset_took_back(server, preset):
    plain, ours = (
        choice(server, model=model, logprobs=True, top_logprobs=3)["logprobs"]["content"]
        for model in (server.model, preset)
    )
    place = [entry["token"] for entry in plain].index(" Paris")
    assert [len(entry["top_logprobs"]) for entry in ours[: place + 1]] == [3] * place + [1]
    assert ours[place]["top_logprobs"][0]["token"] == ours[place]["token"] != " Paris"


def test_forced_tokens_have_them_after_backtracks_and_forks(server):
    body = """await aici.FixedTokens("It is")
await aici.gen_text(max_tokens=2)
label = aici.Label()
await aici.gen_text(max_tokens=3)
await aici.FixedTokens(" not Rome but", following=label)
if not await aici.fork(2):
    aici.cancel()
await aici.gen_text(max_tokens=2)
await aici.FixedTokens(", I think.")"""
    reply = choice(server, program(body), max_tokens=30, **LISTED)
    assert reply["message"]["content"].endswith(", I think.")
    assert_the_models_own(server, reply["token_ids"], reply["logprobs"]["content"])


def test_a_stack_of_three_with_a_format_and_logprobs_streams(server):
    stack = {"name": "reasoning-budget", "arg": {"max_tokens": 4}}, ban("Paris"), {"name": "dry"}
    chunks = streamed(server, *stack, response_format=CITY_FORMAT, max_tokens=80, **LISTED)
    thought, answer = text_of(chunks).split("</think>")
    jsonschema.validate(json.loads(answer), CITY)
    assert thought.startswith("<think>") and "Paris" not in answer and len(chunks) > 5
    budget, banned, _ = chunks[-1]["aici"]["results"]
    assert budget["thinking_tokens"] <= 4 and "rewinds" in banned
    tokens = [token for chunk in chunks for token in chunk.get("token_ids") or ()]
    entries = [e for chunk in chunks if chunk.get("logprobs") for e in chunk["logprobs"]["content"]]
    # Within the format they are shares of its mask, as in stock. The differential compares those.
    assert_the_models_own(server, tokens[:12], entries[:12])
    assert entries[-1]["logprob"] == pytest.approx(0, abs=1e-4)  # only an EOS could follow


def test_run_gives_them_with_each_sampled_piece(server):
    events = server.client.stream([ban("zebra")], messages=QUESTION, max_tokens=3, logprobs=3)
    pieces = [p for e in events for fork in getattr(e, "forks", ()) for p in fork.pieces]
    plain = choice(server, max_tokens=3, **LISTED)["logprobs"]["content"]
    assert [p.logprob for p in pieces] == pytest.approx([e["logprob"] for e in plain], abs=2e-3)
    assert all(len(p.top_logprobs) == 3 and p.entropy > 0 for p in pieces)

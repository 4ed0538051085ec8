"""Rollouts and secrets, on a model whose probabilities are plain to see."""

import math
from typing import Literal

import pydantic
import pytest

import pyaici
import pyaici.server as aici


@pyaici.program(temperature=2, seed=0)
async def branches(word: str) -> str:
    await aici.FixedTokens(word + "\n")
    await aici.gen_text(regex="[AB]", max_tokens=1)
    start = aici.Label()
    await aici.gen_text(regex="[AB]{2}", max_tokens=2)
    if await aici.fork(2):
        await aici.FixedTokens("!", following=start)
    return await aici.gen_text(regex="[xyz]", max_tokens=1)


def test_each_fork_has_its_own_mask_and_probabilities(scripted, client):
    program = branches.options(client=client)
    rollouts = program.rollouts(["aaa", "bbb"], n=3)
    assert len(rollouts) == 12 and not any(rollout.error for rollout in rollouts)
    for rollout in rollouts:
        ending = [False, True] if rollout.fork else [True] * 3
        assert rollout.sampled == [False] * 4 + [True, *ending]
        assert bytes(rollout.token_ids).decode() == rollout.text and rollout.result in "xyz"
        # The model gives its favourite a logit of 9, and each other token 0.
        logit = 9 * (rollout.text[4] == "AB"[rollout.input])
        total = math.exp(9) + scripted.vocabulary.size - 1
        assert rollout.model_logprobs[4] == pytest.approx(logit - math.log(total), abs=1e-4)
        drawn = logit / 2 - math.log(math.exp(4.5) + 1)
        assert rollout.logprobs[4] == pytest.approx(drawn, abs=1e-4)
        assert rollout.logprobs[-1] == pytest.approx(-math.log(3), abs=1e-4)
    assert len({rollout.text for rollout in rollouts if rollout.input == 0}) > 2
    assert program.rollouts(["aaa", "bbb"], n=3) == rollouts


def test_a_probability_that_is_not_known_is_not_made_up(client):
    @pyaici.program
    async def narrow() -> str:
        return await aici.gen_text(max_tokens=2, top_k=3)

    @pyaici.program(client=client)
    async def outer(_: int) -> str:
        return await narrow()

    with pytest.raises(ValueError, match="with top_p"):
        branches.options(top_p=0.9).rollouts(["a"])
    assert "top_k" in outer.rollouts([0])[0].error


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr
    keys: dict[str, list[pydantic.SecretBytes]]
    note: str


def test_secrets_travel_both_ways():
    @pyaici.program
    async def rotate(old: pydantic.SecretStr) -> Login:
        new = old.get_secret_value()[::-1]
        return Login(password=new, keys={"a": [new.encode()]}, note="*" * 10)

    login = rotate.test("abc")
    assert login == Login(password="cba", keys={"a": [b"cba"]}, note="*" * 10)


def test_a_rollout_outlasts_a_retry_under_a_narrow_mask(client):
    @pyaici.program(client=client, temperature=0, max_tokens=40)
    async def tags(line: str) -> list[str]:
        await aici.FixedTokens(line + "\n")
        return sorted(await aici.gen(set[Literal["A", "B"]]))

    (rollout,) = tags.rollouts(['["a", "a"]'])
    assert not rollout.error and rollout.result

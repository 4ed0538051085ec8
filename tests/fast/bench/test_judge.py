"""The differential's verdicts on replies that have the same tokens, which need no model."""

from dataclasses import replace
from math import log
from types import SimpleNamespace

import pytest

from aici_bench.differential import cases
from aici_bench.differential.answers import Answer, Choice, Position
from aici_bench.differential.corpus import Case
from aici_bench.differential.judge import Judge

PLAIN = Case("plain", "?", {})
FORMAT = replace(PLAIN, pattern="a")


def answer(shares=None, **changes):
    top = {text: log(share) for text, share in (shares or {"a": 0.8, "b": 0.15, "c": 0.05}).items()}
    choice = Choice("a", finish_reason="stop", tokens=[1], logprobs=[Position(top["a"], top)])
    return Answer({0: replace(choice, **changes)}, {"prompt": 3, "reply": 1}, [7, 8, 9])


@pytest.mark.parametrize(
    ("case", "ours", "verdict"),
    [
        (PLAIN, answer(), "same"),
        (PLAIN, answer(text="a "), "different"),
        (PLAIN, answer(stop_reason='{"result": 1}'), "different"),
        (PLAIN, answer(finish_reason="length"), "different"),
        (PLAIN, answer(logprobs=[]), "different"),
        (PLAIN, replace(answer(), usage={"prompt": 3, "reply": 2}), "different"),
        (FORMAT, Answer(error="no"), "different"),
        (FORMAT, answer({"a": 0.64, "\\": 0.2, "b": 0.12}), "stock blocks an alternative"),
        (PLAIN, answer({"a": 0.64, "\\": 0.2, "b": 0.12}), "different"),
        (FORMAT, answer({"a": 0.4, "\\": 0.2, "b": 0.075}), "different"),  # a share is unexplained
        (FORMAT, answer({"a": 0.94, "c": 0.06}), "different"),  # our mask is the narrower
    ],
)
def test_verdict(case, ours, verdict):
    assert Judge(None, tolerance=0.005).compare(case, answer(), ours).verdict == verdict


def test_the_first_requests_are_already_of_every_kind():
    every = cases()
    kinds = {case.kind for case in every}
    assert len(every) > 200 and {case.kind for case in every[: len(kinds)]} == kinds
    assert len({(case.route, case.stream) for case in every}) == 8


@pytest.mark.parametrize(
    ("text", "verdict"), [("", "stock's reply is invalid"), ("a", "different")]
)
def test_only_an_id_with_no_token_excuses_a_mask_on_plain_text(text, verdict):
    def post(path, body):
        return {"prompt": text} if "detokenize" in path else {"choices": [{"token_ids": [1]}]}

    judge = Judge(SimpleNamespace(model="m", post=post), tolerance=0.005)
    assert judge.compare(PLAIN, answer(), answer(text="b", tokens=[2])).verdict == verdict

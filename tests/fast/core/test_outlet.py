"""Where a request's stops end a reply."""

import pytest

from tests.fast.core.rig import ABC, EOS, VOCABULARY, Rig, force, new_context
from vllm_aici import protocol as p
from vllm_aici.core.events import RunSpec
from vllm_aici.core.outlet import Outlet
from vllm_aici.core.run import Run


def start(source=b"pass", repeats=None, **options):
    program = p.Program("python", "main.py", source)
    spec = RunSpec(program, reply=True, stack=p.Stack(options=p.ReplyOptions(**options)))
    rig = Rig()
    rig.run = Run(new_context(), spec, list(b"p"), p.RequestInfo(40))
    rig.forks = rig.run.sequences
    rig.run.start()
    return rig, Outlet(rig.run, repeats)


def write(rig, tokens):
    for token in tokens:
        rig.send(p.Sample())
        rig.draw([token])
    rig.send(p.Sample())


def seen(outlet):
    tokens, _, ending = outlet.take()
    return VOCABULARY.detokenize(tokens), ending and ending[:2]


@pytest.mark.parametrize(
    ("options", "tokens", "expected"),
    [
        ({"stop": ["bc", "ab"]}, [*b"x", ABC, *b"y"], (b"xabc", ("stop", "ab"))),
        ({"stop": ["é!"]}, "aé!b".encode(), ("aé!".encode(), ("stop", "é!"))),
        ({"stop": ["a"], "min_tokens": 2}, b"aabab", (b"aaba", ("stop", "a"))),
        ({"stop_token_ids": [ord("b")]}, b"abc", (b"ab", ("stop", ord("b")))),
        ({"stop": ["<eos>"], "ignore_eos": True}, [EOS, *b"a"], (b"a", None)),
        (
            {"stop": ["<eos>"], "ignore_eos": True, "shows_special_tokens": True},
            [EOS, *b"a"],
            (b"", ("stop", "<eos>")),
        ),
    ],
)
def test_the_first_stop_to_be_complete_ends_it(options, tokens, expected):
    rig, outlet = start(**options)
    write(rig, tokens)
    assert seen(outlet) == expected


def test_limits_that_contradict_each_other_are_not_blamed_on_the_controller():
    rig, _ = start(allowed_token_ids=[EOS], min_tokens=1)
    rig.send(p.Sample())
    assert rig.run.error == "allowed_token_ids and min_tokens together allow no token"


def test_a_controllers_own_text_holds_no_stop():
    rig, outlet = start(stop=["END"], stop_token_ids=[ord("!")])
    rig.send(force(b"an END!"), p.Sample())
    assert seen(outlet) == (b"an END!", None) and outlet.exempt == 6
    rig.draw(b" ")
    rig.send(force(b"the END."), force(b"END.", 4, generated=True), p.Sample())
    assert seen(outlet) == (b" the END", ("stop", "END"))


@pytest.mark.parametrize(
    ("last", "result", "warning"),
    [(p.SetResult(b"7"), b"7", "before its controller"), (p.Exit("oops"), None, "oops")],
)
def test_a_stop_waits_for_a_result_that_may_come(last, result, warning):
    rig, outlet = start(b"aici.set_result(7)", stop=["b"])
    write(rig, b"abc")
    assert seen(outlet) == (b"a", None)
    rig.draw(b"d")
    rig.send(last)
    tokens, _, ending = outlet.take()
    assert (bytes(tokens), ending.stop, ending.outcome.result) == (b"b", "b", result)
    assert warning in ending.outcome.warnings[0]


def test_a_repetition_ends_it():
    rig, outlet = start(repeats=lambda tokens: tokens[-2:] == [*b"aa"])
    write(rig, b"baab")
    assert seen(outlet) == (b"baa", ("repetition", None))

"""What an OpenAI caller is sent, and when."""

import pytest

from tests.fast.core.rig import AB, ABC, EOS, PROGRAM, Rig, force, new_context
from vllm_aici import protocol as p
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Draw


def test_text_is_held_until_it_is_settled():
    rig = Rig(reply=True)
    rig.send(force(b"abc"))
    assert rig.released() == b""
    rig.send(p.Sample(hold=3))
    assert rig.released() == b"ab"
    rig.draw(b"d")
    rig.send(force(b"X", 2), p.Sample())
    assert rig.released() == b"X"
    rig.draw([EOS])
    rig.send(force(b"!"), p.Exit())
    assert rig.run.release() == list(b"!")


@pytest.mark.parametrize(("hold", "text"), [(None, b"ab"), (1, b"")])
def test_a_lease_settles_as_it_goes_unless_it_holds(hold, text):
    rig = Rig(reply=True)
    rig.send(p.Sample(lease=p.Lease(3), hold=hold))
    rig.draw(b"abc")
    assert rig.released() == text


def test_length_releases_what_was_held():
    rig = Rig(reply=True, max_tokens=2)
    rig.send(force(b"abc"))
    assert rig.released() == b"ab"


def test_nothing_is_sent_while_several_forks_could_be_the_reply():
    rig = Rig(reply=True)
    rig.send(p.Fork(3), force(b"zero"), p.Sample())
    rig.send(force(b"one"), p.Exit(), fork=1)
    rig.send(p.Exit(cancelled=True))
    assert rig.released() == b""
    rig.send(force(b"two"), p.Exit(), fork=2)
    assert rig.released() == b"one"


def test_cancel_others_lets_the_winner_stream():
    rig = Rig(reply=True)
    rig.send(p.Fork(2), force(b"zero"), p.Sample())
    rig.send(force(b"one"), p.CancelOthers(), p.Sample(), fork=1)
    assert rig.released() == b"one"


@pytest.mark.parametrize(("backtrack", "error"), [(1, False), (2, True)])
def test_settled_text_cannot_be_taken_back(backtrack, error):
    rig = Rig(reply=True)
    rig.send(force(b"ab"), p.Sample())
    rig.draw(b"c")
    rig.send(force(b"", backtrack, heal=True))
    assert ("already sent" in rig.run.error) == error


def test_the_prompt_cannot_be_taken_back():
    rig = Rig(reply=True)
    rig.send(force(b"x", 1))
    assert "into the prompt" in rig.run.error


@pytest.mark.parametrize(("tokens", "text"), [([ABC], b"c"), ([AB, *b"d"], b"d"), (b"abe", b"e")])
def test_healing_does_not_repeat_the_prompt(tokens, text):
    rig = Rig(prompt=[*b"x", AB], reply=True)
    rig.send(force(b"", 1, heal=True))
    sent = b""
    for token in tokens:
        rig.send(p.Sample())
        sent += rig.released()
        rig.draw([token])
    rig.send(p.Exit())
    assert sent + rig.released() == text
    assert rig.result.forks[0].text == text.decode()


def test_healing_that_changes_the_prompt_fails():
    rig = Rig(prompt=[*b"x", AB], reply=True)
    rig.send(force(b"az", 1, heal=True), p.Exit())
    assert rig.released() == b"" and "does not restore the prompt" in rig.run.error


@pytest.mark.parametrize(
    ("private", "backtrack", "others"),
    [(1, 2, [1, 0, 0, 0]), (1, 1, [1, 1, 1, 1, 1]), (0, 2, [1, 1, 1, 1])],
    ids=["a preset takes text back", "it only looks ahead", "no preset"],
)
def test_the_likeliest_tokens_do_not_show_what_a_preset_took_back(private, backtrack, others):
    stack = p.Stack(options=p.ReplyOptions(logprobs=1), preset="x" * private, private=private)
    run = Run(new_context(), RunSpec(PROGRAM, reply=True, stack=stack), [1], p.RequestInfo(9))
    run.start()
    sequence = run.sequences[0]
    for token in b"abc":
        run.on_message(sequence, p.Sample(hold=1, private=token == ord("c")))
        run.on_draws(sequence, [Draw(token, sequence.mask)])
    run.on_message(sequence, force(b"XYZ", backtrack))
    run.on_message(sequence, p.Exit())
    sequence.steps |= {at: p.Step(0, -2.0, top=[(ord("b"), -1.0)]) for at in range(1, 6)}
    assert run.release() and [len(step.top) for step in run.reply.steps] == others

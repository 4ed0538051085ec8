"""A controller may look past the request's limit, but what it draws there is never the reply."""

from tests.fast.core.rig import CONTEXT, Rig, force
from vllm_aici import protocol as p


def test_private_tokens_are_drawn_past_the_limit_and_taken_back():
    rig = Rig(max_tokens=2, reply=True)
    rig.send(force(b"ab"), p.Sample(private=True, hold=1))
    assert rig.draw(b"c")[0].tokens == list(b"c")
    rig.send(force(b"", backtrack=2), p.Sample(at_limit=True))
    assert (rig.released(), rig.reasons) == (b"a", ["length"])


def test_private_tokens_that_are_kept_do_not_lengthen_the_reply():
    rig = Rig(max_tokens=2, reply=True)
    rig.send(force(b"ab"), p.Sample(private=True, lease=p.Lease(1000)))
    assert len(rig.draw(b"c" * 40)[0].tokens) == p.MAX_OVERRUN
    assert rig.send(p.Sample(private=True))[0].tokens == []
    assert rig.released() == b"ab"
    rig.send(p.Exit())
    assert rig.released() == b""
    assert rig.result.forks[0].text == "ab"


def test_a_full_context_has_no_room_for_a_private_token():
    rig = Rig()
    assert rig.send(force(b"a" * (CONTEXT - 1)), p.Sample(private=True))[0].tokens == []
    assert rig.reasons == [None]

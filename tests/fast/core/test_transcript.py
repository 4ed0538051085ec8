"""A client can rebuild every fork from a stream's deltas, and no message makes the core raise."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pyaici import results
from tests.fast.core.rig import AB, ABC, EOS, UNUSED, VOCABULARY, Rig, only
from vllm_aici import protocol as p
from vllm_aici import wire

# With the bytes of é and €, so that characters are split, completed and broken.
tokens = st.lists(st.sampled_from([*"ab€é".encode(), AB, ABC, EOS]), max_size=4)
splices = st.builds(p.Splice, st.sampled_from([0, 0, 1, 2, 3]), tokens, tokens, st.booleans())
leases = st.none() | st.builds(p.Lease, st.integers(1, 3))
messages = st.one_of(
    splices,
    st.builds(p.Sample, lease=leases, hold=st.none() | st.integers(0, 9)),
    st.builds(p.Sample, splices=st.lists(splices, max_size=2)),
    st.builds(p.SetPrompt, tokens),
    st.sampled_from(
        [
            *[p.Fork(2), p.Fork(3), p.Log("log"), p.Idle(), p.Gather(b"1"), p.WaitForks([1])],
            *[p.Exit(), p.Exit(cancelled=True), p.Sample(only([UNUSED])), p.Score([[1] * 70])],
        ]
    ),
)
# Which fork acts, what it sends if it may, what the model draws, and whether a report follows.
histories = st.lists(
    st.tuples(st.integers(0, 5), messages, tokens, st.booleans()), min_size=3, max_size=20
)


def play(rig, history):
    """Yield each fork's tokens whenever a report is due."""
    truth = {}
    for index, message, draws, report in history:
        if not rig.run.live:
            break
        fork = list(rig.run.live.values())[index % len(rig.run.live)]
        if fork.call is None:
            rig.send(message, fork=fork.id)
        if isinstance(fork.call, p.Sample):
            rig.draw(draws, fork=fork.id)
        truth = {i: fork.tokens(0, len(fork)) for i, fork in rig.run.live.items()}
        if report:
            yield truth
    yield truth
    rig.run.stop("length")
    yield {}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(tokens, histories)
def test_deltas_rebuild_tokens_and_text(prompt, history):
    rig = Rig(prompt, max_tokens=12)
    ids, texts = {}, {}
    for truth in play(rig, history):
        for event in rig.transcript.add(rig.run.report()):
            assert isinstance(event, wire.RunDelta)
            for delta in event.forks:
                known = ids.get(delta.index, [])
                assert delta.backtrack <= len(known)
                ids[delta.index] = known[: len(known) - delta.backtrack] + delta.token_ids
                text = texts.get(delta.index, b"")
                if delta.parent is not None:
                    text = inherited(delta).encode()
                for piece in delta.pieces:
                    assert piece.removed_bytes <= len(text)
                    text = text[: len(text) - piece.removed_bytes] + piece.text.encode()
                texts[delta.index] = text
        assert all(ids[index] == truth[index] for index in truth.keys() & ids.keys())
    for fork in rig.result.forks:
        assert (ids[fork.index], texts[fork.index].decode()) == (fork.token_ids, fork.text)
        kept = rig.forks[fork.index].prompt_kept
        if kept == rig.forks[fork.index].prompt_len:
            data = VOCABULARY.detokenize(fork.token_ids[kept:])
            assert fork.text == data.decode(errors="replace")


def inherited(delta):
    """A new fork's `text` starts with what stood at the fork."""
    own = "".join(" ↩ " * bool(piece.backtrack) + piece.text for piece in delta.pieces)
    assert delta.text.endswith(own)
    return delta.text.removesuffix(own)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(tokens, histories)
def test_a_reply_is_the_same_however_often_it_is_read(prompt, history):
    streamed, whole = Rig(prompt, 12, reply=True), Rig(prompt, 12, reply=True)
    pieces = [streamed.released() for _ in play(streamed, history)]
    list(play(whole, history))
    text = whole.released()
    if not (streamed.run.error or whole.run.error):
        assert b"".join(pieces) == text


def test_writes_come_in_order_whichever_forks_make_them():
    rig, client = Rig(), results.Transcript()
    rig.send(p.Fork(3))
    for fork, op in (2, "Set"), (0, "Append"), (1, "Append"), (0, "Append"):
        rig.send(p.WriteVar("x", b"%d" % fork, op), fork=fork)
    events = rig.transcript.add(rig.run.report())
    writes = [w["WriteVar"] for event in events for fork in event.forks for w in fork.storage]
    assert [write["version"] for write in writes] == [1, 2, 3, 4]
    for event in events:
        client.add(event)
    assert client.result().variables == {"x": "2010"}
    assert len(client.result().forks) == 3

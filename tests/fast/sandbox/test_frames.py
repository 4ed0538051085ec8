import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_aici import protocol as p
from vllm_aici.errors import ControllerError
from vllm_aici.sandbox import frames

MESSAGES = [
    p.Sample(b"\xff" * 8, [p.Splice(1, [2, 3], [4])], p.Sampling(0.5), p.Lease(3), 7),
    p.Log("żółw"),
    p.WriteVar("name", b"value", "Append", 3),
    p.Score([[1, 2], [3]]),
    p.Exit("error"),
    p.Idle(),
]
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def decode_all(chunks):
    splitter, messages = frames.Splitter(), []
    for chunk in chunks:
        splitter.buffer += chunk
        while (body := splitter.take()) is not None:
            messages.append(frames.decode_guest(body))
    return messages


@quick
@given(st.lists(st.sampled_from(MESSAGES), max_size=6), st.integers(1, 40))
def test_messages_survive_any_chunking(messages, size):
    stream = b"".join(map(frames.encode, messages))
    assert decode_all(stream[i : i + size] for i in range(0, len(stream), size)) == messages


@quick
@given(st.sampled_from(MESSAGES), st.integers(0, 60), st.integers(0, 3), st.binary(max_size=9))
def test_a_damaged_frame_is_a_valid_message_or_the_controllers_fault(message, at, cut, junk):
    body = frames.encode(message)[4:]
    with contextlib.suppress(ControllerError):
        decoded = frames.decode_guest(body[:at] + junk + body[at + cut :])
        assert decode_all([frames.encode(decoded)]) == [decoded]


@quick
@given(st.lists(st.binary(max_size=12), max_size=5))
def test_noise_is_incomplete_or_the_controllers_fault(chunks):
    with contextlib.suppress(ControllerError):
        assert all(isinstance(message, frames.GuestFrame) for message in decode_all(chunks))


@pytest.mark.parametrize(
    "body",
    [
        b"",
        msgspec.msgpack.encode(["Splice", -1, []]),
        msgspec.msgpack.encode(["Sample", None, [], [float("nan")]]),
        msgspec.msgpack.encode(p.Resumed()),
        b"\x92\xa3Log\xa1\xff",
        b"\x92\xa4Idle" + b"\x91" * 100_000 + b"\x00",
    ],
    ids=["empty", "negative", "nan", "a reply", "not utf-8", "deep"],
)
def test_malformed(body):
    with pytest.raises(ControllerError, match="malformed"):
        frames.decode_guest(body)


def test_bytes_may_fill_a_frame():
    overhead = len(frames.encode(p.Ask(bytes(1 << 20)))) - 4 - (1 << 20)
    largest = p.Ask(bytes(frames.MAX_FRAME_BYTES - overhead))
    assert decode_all([frames.encode(largest)]) == [largest]
    with pytest.raises(ControllerError, match="17 MiB"):
        decode_all([frames.encode(p.Ask(largest.json + b"x"))[:4]])


def test_lists_get_less_room_even_behind_a_bulk_message():
    tokens = [0] * frames.MAX_LIST_FRAME_BYTES
    assert decode_all([frames.encode(p.SetPrompt(tokens[:-20]))])
    for message in (p.SetPrompt(tokens), ["Ask", b"", tokens]):
        with pytest.raises(ControllerError, match="3 MiB"):
            frames.decode_guest(msgspec.msgpack.encode(message))

"""Messages on a byte stream: a 32-bit length, then that much MessagePack."""

import struct
import zlib
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from vllm_aici import protocol
from vllm_aici.config import MIB
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import GuestMessage, HostMessage, Message

READ_BYTES = 1 << 16
MAX_FRAME_BYTES = 17 * MIB
# Lists cost far more to decode than bytes do, so messages that hold them get less room.
MAX_LIST_FRAME_BYTES = 3 * MIB
NO_LIMIT = 1 << 32  # for the host's frames
DECODE_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError


class Branch(Message, frozen=True):
    """Fork once. It comes with the copy's two sockets: its channel, and one to say hello on."""


class Replay(Message, frozen=True):
    """Replies for the guest to take before any other. The host has heard what it says meanwhile."""

    history: bytes = b""  # their frames
    # These two are only for where forks are replayed.
    seed: int | None = None  # for `random`, if the request has none
    fingerprint: int | None = None  # of what the guest should have said by the last reply

    def after(self, opening: HostMessage) -> "Replay":
        return replace(self, history=encode(opening) + self.history)


class Replaying(Message, frozen=True):
    """A guest in a long replay asks for more time. The host grants it with `NO_REPLAY`."""


NO_REPLAY = Replay()
HostFrame = HostMessage | Branch | Replay
GuestFrame = GuestMessage | Replaying

_HEADER = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode_guest = msgspec.msgpack.Decoder(GuestFrame).decode
decode_host = msgspec.msgpack.Decoder(HostFrame).decode
decode_reply = msgspec.msgpack.Decoder(HostMessage).decode

_BULK = (
    protocol.Ask,
    protocol.Exit,
    protocol.Gather,
    protocol.Log,
    protocol.SetResult,
    protocol.WriteVar,
)
# The array's length is part of each, or a list could ride along as a field to be skipped.
_BULK_PREFIXES = tuple(
    bytes([0x90 + 1 + len(kind.__struct_fields__)]) + _encode(kind.__name__) for kind in _BULK
)


def encode(message: Message) -> bytes:
    body = _encode(message)
    return _HEADER.pack(len(body)) + body


def check_size(body: bytes | bytearray, start: int = 0) -> None:
    """Raise if the guest message that fills `body[start:]` is too large for its kind."""
    size = len(body) - start
    if size > MAX_LIST_FRAME_BYTES:
        is_bulk = body.startswith(_BULK_PREFIXES, start)
        limit = MAX_FRAME_BYTES if is_bulk else MAX_LIST_FRAME_BYTES
        if size > limit:
            raise _too_large(size, limit)


def decode_guest(body: bytes | bytearray) -> GuestFrame:
    check_size(body)
    try:
        message: GuestFrame = _decode_guest(body)
    except DECODE_ERRORS as error:
        raise ControllerError(f"the controller sent a malformed message: {error!s:.200}") from None
    if type(message) is protocol.Exit and message.server_fault:  # that is for the pool to say
        return replace(message, server_fault=False)
    return message


def _too_large(size: int, limit: int) -> ControllerError:
    return ControllerError(f"a message of {size} bytes is over the limit of {limit // MIB} MiB")


class Splitter:
    """Cuts a stream into the bodies of its frames."""

    __slots__ = ("_limit", "buffer")

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        self.buffer = bytearray()
        self._limit = limit

    def take(self) -> bytearray | None:
        """Remove the first frame from `buffer`, if it is whole."""
        buffer = self.buffer
        if len(buffer) < 4:
            return None
        (size,) = _HEADER.unpack_from(buffer)
        if size > self._limit:
            raise _too_large(size, self._limit)
        end = 4 + size
        if len(buffer) < end:
            return None
        body = buffer[4:end]
        del buffer[:end]
        return body

    def wait(self, read: Callable[[], bytes]) -> bytearray:
        """Add what `read` gives until a frame is whole, and take that."""
        while (body := self.take()) is None:
            self.buffer += read()
        return body


def fingerprint(message: GuestMessage, previous: int) -> int:
    """Extend a checksum of what a guest has said, leaving out what may differ in a replay."""
    if isinstance(message, protocol.Log):
        return previous
    if isinstance(message, protocol.Sample):
        message = replace(message, micros=0)
    return zlib.crc32(encode(message), previous)

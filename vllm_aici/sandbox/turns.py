"""What a shared worker and its host say to each other.

A worker holds many *tasks*, each a built-in controller or a job that a guest has delegated. A
task's *turn* lasts from one reply to its next call. The host hears a turn whole or not at all, so
the replies so far are all that it needs to start the task again somewhere else.

Told to `Branch`, a worker leaves a sleeping copy of itself, a *standby*. If that takes over, its
tasks need only the replies since the copy.
"""

import struct
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Draft, GuestMessage, Message, RequestInfo, Sample, Start, Value
from vllm_aici.sandbox import frames

MASK_SLOTS = 512
NO_SLOT = -1
# A worker may take as much memory as this many sequences.
MEMORY_SHARES = 4

# A worker stuck in native code cannot say whose fault that is. So before each turn it writes to a
# file that the host keeps: the task's key, or 0 between turns, and its own CPU time.
MARK = struct.Struct("<Qd")


class Share(Message, frozen=True):
    """Stands in place of `Start`: become a worker. It comes with the file for the mark."""


class TakeOver(Message, frozen=True):
    """Wakes a standby, and comes with a file for its mark. It has sent no masks so far."""

    keys: list[int]  # the tasks to keep; each rests until its `Reply`


class Job(Message, frozen=True):
    data: bytes
    request: RequestInfo
    debt_s: float  # what the guest's earlier jobs have taken beyond their share


class Open(Message, frozen=True):
    """Start a task. It says nothing until it has had all of `replies`."""

    key: int
    opening: Start | Job
    replies: bytes  # their frames


class Reply(Message, frozen=True):
    """One reply, or for a task that a standby has kept, all those since the copy."""

    key: int
    replies: bytes


class Drop(Message, frozen=True):
    key: int


Order = Open | Reply | Drop


class Orders(Message, frozen=True):
    orders: list[Order]


class Turn(Value, frozen=True):
    """With no messages and no `result`, the task has left, and needs a private sandbox.

    If the last message is a `Sample`, `slots` has one for each of its masks. A mask that is present
    goes into its slot, and one that is left out is found there.
    """

    key: int
    messages: list[GuestMessage]
    slots: Sequence[int] = ()
    result: bytes | None = None  # of a job
    debt_s: float = 0.0  # with a result


class Turns(Message, frozen=True):
    turns: list[Turn]
    replay_s: float  # the CPU time that the live tasks have taken since they began


class Copied(Message, frozen=True):
    """Answers `Branch`, after every turn that the copy has taken too."""

    made: bool


def change_masks(sample: Sample, change: Callable[[bytes | None], bytes | None]) -> Sample:
    """It visits them in the order of `Turn.slots`."""
    mask, lease = change(sample.mask), sample.lease
    if lease is not None:
        drafts = lease.drafts and tuple(Draft(d.token, change(d.mask)) for d in lease.drafts)
        lease = replace(lease, until=change(lease.until), drafts=drafts)
    return replace(sample, mask=mask, lease=lease)


SHARE = frames.encode(Share())
decode_orders = msgspec.msgpack.Decoder(Orders | frames.Branch).decode
decode_take_over = msgspec.msgpack.Decoder(TakeOver).decode
_decode_turns = msgspec.msgpack.Decoder(Turns | Copied).decode


def decode_turns(body: bytes | bytearray) -> Turns | Copied:
    try:
        return _decode_turns(body)
    except frames.DECODE_ERRORS as error:
        raise ControllerError(f"a shared worker sent a malformed message: {error!s:.200}") from None

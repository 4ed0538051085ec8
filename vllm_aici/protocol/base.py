"""The limits, the layout of masks, and what every message is made of."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_TEMPERATURE = 2  # vLLM's workers refuse more
MAX_TOP = 1024
MAX_NODES = 256  # of all of a sequence's logit programs together
MAX_OBSERVED = 32
MAX_BEAMS = 128
MAX_DRAFTS = 16
MAX_EXAMPLE_BYTES = 4096
MAX_OVERRUN = 32  # how far private tokens may lie past the request's `max_tokens`
MAX_FORESEEN = 64  # a wrong guess of so many tokens wastes little

Token = Annotated[int, Meta(ge=0, lt=1 << 31)]
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Name = Annotated[str, Meta(max_length=4096)]
Language = Literal["python", "javascript", "declctrl", "wasm"]


def mask_bytes(vocab_size: int) -> int:
    return (vocab_size + 31) // 32 * 4


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Value(Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class Message(Struct, frozen=True, array_like=True, gc=False, tag=True):
    pass

"""The outline of an unfinished text: all that decides what its grammar allows next.

llguidance does not say which state it is in, so we work that out where we can. Texts with one
outline share a mask, and tokens that leave the outline as it is need no round trip.
"""

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple, Protocol

from vllm_aici.protocol import allows
from vllm_aici.vocabulary import Vocabulary
from vllm_aici.vocabulary.index import bit_set

_ENDLESS = 1 << 32  # tokens


class Stretch(NamedTuple):
    """The mask stays for this many tokens, unless one of `enders` comes."""

    tokens: int
    enders: bytes

    def outlasts(self, token: int) -> bool:
        """Whether it is as good as new after `token`, which only one with no end is."""
        return self.tokens > _ENDLESS and not allows(self.enders, token)


class Outline(NamedTuple):
    key: Hashable
    stretch: Stretch | None = None
    # Whether the key and a token decide the next outline. A key may leave out a far bound.
    leads: bool = True


class Outliner(Protocol):
    def __call__(self, text: bytes) -> Outline | None:
        """Each text goes on from the last. The answer is `None` where it cannot tell."""

    def rewind(self, length: int) -> None:
        """The text was cut to `length`."""


@cache
def fragments(vocabulary: Vocabulary) -> int:
    """The tokens that hold part of a character, as bits."""
    tokens = enumerate(vocabulary.tokens)
    broken = (token for token, text in tokens if text.decode(errors="ignore").encode() != text)
    return bit_set(broken, vocabulary.size)

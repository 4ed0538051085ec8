"""Texts that a reply may be repeating, and how to find the reply's place in one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A reply is looked up by at most this many of its last bytes.
TAIL_BYTES = 32
TOKEN_BYTES = 4  # about
# After a change, a reply most likely goes on within this distance of where it left its source.
_NEAR_BYTES = 1024
# A shorter match is too often chance to be remembered as the reply's place.
_SURE_BYTES = 12
# A record keeps about this many surprises, so that it soon follows a change.
_MEMORY = 8


@dataclass(eq=False, slots=True)
class Record:
    """How well one kind of guess has held lately.

    With no record, a reply that has followed a text for n tokens is expected to follow it for n
    more. Hits and misses then correct those odds, each by as much as it was a surprise.
    """

    hits: float = 1.0
    misses: float = 1.0

    def chance(self, matched: int) -> float:
        """That the next token is right, after a match of so many bytes."""
        odds = matched / TOKEN_BYTES * self.hits / self.misses
        return odds / (1 + odds)

    def add(self, matched: int, held: int, missed: bool) -> None:
        """A guess after such a match was right for `held` bytes."""
        expected = matched / (matched + TOKEN_BYTES)
        # A wrong token often begins rightly, as with a space.
        self.hits += max(0, held - missed) / TOKEN_BYTES * (1 - expected)
        self.misses += missed * expected
        if (excess := max(self.hits, self.misses) / _MEMORY) > 1:
            self.hits, self.misses = max(0.25, self.hits / excess), max(0.5, self.misses / excess)


class Allowance:
    """Searching runs on the engine's thread, so a sequence earns its share of it by the token."""

    _PER_TOKEN, _MOST = 1 << 14, 1 << 21  # bytes to search: some microseconds, and a millisecond

    def __init__(self) -> None:
        self._bytes = self._MOST

    def earn(self, tokens: int) -> None:
        self._bytes = min(self._MOST, self._bytes + tokens * self._PER_TOKEN)

    def spend(self, num_bytes: int) -> bool:
        if affords := num_bytes <= self._bytes:
            self._bytes -= num_bytes
        return affords


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the start that they share."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), shorter)


class Match(NamedTuple):
    end: int  # in the source
    length: int


def longest_match(
    source: bytes | bytearray, tail: bytes, start: int, end: int, shortest: int = 1
) -> Match | None:
    """The first place in `source[start:end]` that has the most of the end of `tail`.

    Each search goes on from the last one's find, so the source is read once.
    """
    best = None
    while shortest <= len(tail) and (found := source.find(tail[-shortest:], start, end)) >= 0:
        stop, length = found + shortest, shortest
        while length < min(len(tail), stop) and source[stop - length - 1] == tail[-length - 1]:
            length += 1
        best, shortest, start = Match(stop, length), length + 1, max(0, stop - length)
    return best


@dataclass(eq=False, slots=True)
class Source:
    text: bytes | bytearray
    start: int = 0  # the position in the sequence from which a prediction holds
    place: int = 0  # in the text: where the reply was last sure to be
    record: Record = field(default_factory=Record)

    def find(self, tail: bytes, end: int, allowance: Allowance) -> Match | None:
        """Where `text[:end]` has the reply's `tail`: near its last place, or else anywhere."""
        start = max(0, self.place - TAIL_BYTES)
        best = longest_match(self.text, tail, start, min(end, self.place + _NEAR_BYTES), 2)
        if not (best and best.length == len(tail)) and allowance.spend(end):
            best = longest_match(self.text, tail, 0, end, best.length + 1 if best else 2) or best
        if best and best.length >= _SURE_BYTES:
            self.place = best.end
        return best

"""What a `Search` can look for: phrases, or a regex. A finder keeps no state."""

import itertools
import sys
from bisect import bisect_right
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Protocol

from vllm_aici import isolation
from vllm_aici.generation.reading import Reading
from vllm_aici.generation.regexes import searcher, syntax
from vllm_aici.vocabulary import Vocabulary

OPEN = -1  # more text could make a match of it
# Beyond this many beginnings of phrases, it is quicker to look at every token.
_MAX_BEGINNINGS = 64
# NFC makes these of other characters: the Kelvin sign, the Greek question mark and a Greek accent.
_HAVE_TWINS = frozenset("K;`")
_ASCII = bytes(range(128))


class Finder(Hashable, Protocol):
    is_ascii: bool  # no other character can be part of a match
    reach: int  # how many characters ahead of a match can decide it
    harmless: bytes  # a text of only these has no match, and none begins in it

    def probe(self, chars: str, start: int, final: bool) -> int | None:
        """Where a match from `start` ends; else `OPEN` or `None`."""

    def may_begin(self, char: str) -> bool:
        """Whether a match can begin with it."""

    def openers(self, vocabulary: Vocabulary, reading: Reading) -> int | None:
        """The tokens that hold a match's first character, and maybe more. `None` is all."""


class Phrases:
    """Any number of literal texts."""

    reach = 0

    def __init__(self, phrases: Iterable[bytes], reading: Reading) -> None:
        decoded = (phrase.decode(reading.encoding, "surrogateescape") for phrase in phrases)
        # With none a prefix of another, only a text's neighbours in this list can match it.
        self._sorted: list[str] = []
        for phrase in sorted(map(reading.normalized, decoded)):
            if not self._sorted or not phrase.startswith(self._sorted[-1]):
                self._sorted.append(phrase)
        self._longest = max(map(len, self._sorted))
        self.is_ascii = all(map(str.isascii, self._sorted))
        initials = "".join({phrase[0] for phrase in self._sorted})
        # An escape can spell anything, and an accent can turn any letter into another.
        alarming = f"\\{initials}{initials.upper() * reading.folds}"
        self.harmless = _ASCII.translate(None, alarming.encode()) if self.is_ascii else b""

    def probe(self, chars: str, start: int, final: bool) -> int | None:
        tail = chars[start : start + self._longest]
        index = bisect_right(self._sorted, tail)
        if index and tail.startswith(phrase := self._sorted[index - 1]):
            return start + len(phrase)
        return OPEN if index < len(self._sorted) and self._sorted[index].startswith(tail) else None

    def may_begin(self, char: str) -> bool:
        return self.probe(char, 0, False) is not None

    def openers(self, vocabulary: Vocabulary, reading: Reading) -> int | None:
        beginnings, found = {phrase[:2] for phrase in self._sorted}, 0
        chars = "".join(beginnings)
        if reading.folds or (reading.composes and (_HAVE_TWINS & {*chars} or not chars.isascii())):
            # Characters beyond ASCII have many spellings, so every token with one is an opener.
            found = beyond_ascii(vocabulary)
            beginnings = {_ascii_head(text) for text in beginnings} - {""}
        if reading.folds:
            beginnings = {"".join(cases) for text in beginnings for cases in _cases(text)}
        if len(beginnings) > _MAX_BEGINNINGS:
            return None
        for text in beginnings:
            found |= _may_open(vocabulary, text.encode("latin-1"))
        return found


class Pattern:
    """A regex, in the dialect of constraints."""

    is_ascii = False
    harmless = b""

    def __init__(self, source: str, ignore_case: bool = False) -> None:
        """Raises `ValueError` with the cause."""
        self._whole, self._growing, self._looks_behind = searcher(source, ignore_case)
        # `^` and `\b` see one character back.
        self.reach = 1 + sum(_longest(look.body) for look in self._looks_behind)

    @property
    def matches_nothing(self) -> bool:
        """Whether it matches the empty string."""
        return self._whole.match("") is not None

    def probe(self, chars: str, start: int, final: bool) -> int | None:
        if final and (match := self._whole.match(chars, start)):
            return match.end()
        if match := self._growing.match(chars, start, partial=True):
            return OPEN if match.partial else match.end()
        return None

    def may_begin(self, char: str) -> bool:
        befores = ("", *"a \n")
        return any(self.probe(before + char, len(before), True) is not None for before in befores)

    @isolation.salted_cache(16)  # each single step under a ban asks again
    def openers(self, vocabulary: Vocabulary, reading: Reading) -> int | None:
        if self._looks_behind:
            return None
        found = beyond_ascii(vocabulary)
        for byte in range(128):
            if self.may_begin(chr(byte)):
                found |= vocabulary.index.containing(bytes([byte]))
        return found


def _longest(node: syntax.Node) -> int:
    """The most characters that `node` can match."""
    match node:
        case syntax.Sequence(parts) | syntax.Choice(parts):
            return sum(map(_longest, parts))
        case syntax.Repeat(body, _, most):
            return sys.maxsize if most is None else most * _longest(body)
        case syntax.Group() | syntax.Reference():
            return _longest(node.body)
    return 1


def _ascii_head(text: str) -> str:
    return "".join(itertools.takewhile(str.isascii, text))


def _cases(text: str) -> Iterable[tuple[str, ...]]:
    return itertools.product(*({char, char.upper()} for char in text))


@isolation.salted_cache(256)
def _may_open(vocabulary: Vocabulary, beginning: bytes) -> int:
    return vocabulary.index.containing(beginning) | vocabulary.index.ending_in(beginning[0])


@lru_cache(maxsize=4)
def beyond_ascii(vocabulary: Vocabulary) -> int:
    """The tokens that hold a byte beyond ASCII, as bits."""
    found = 0
    for byte in range(128, 256):
        found |= vocabulary.index.containing(bytes([byte]))
    return found

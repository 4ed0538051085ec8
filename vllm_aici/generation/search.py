"""Finds phrases and regexes in a text that grows, and sometimes shrinks.

A search remembers the places where a match has begun, and looks only at those and at new text.
Patterns see characters, so an unfinished one at the end of the text is left for later.
"""

import codecs
import itertools
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import regex

from vllm_aici import isolation
from vllm_aici.vocabulary import Vocabulary

_OPEN = -1  # more text could make a match of it
# Beyond this many beginnings of phrases, it is quicker to look at every token.
_MAX_BEGINNINGS = 64
# An assertion about what follows; or an escape or a class, in which one could seem to stand.
_ASSERTION = regex.compile(
    r"(?s)(?P<ahead>\\[bBmMZz]|\$|\(\?!)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*+\]"
)


class Span(NamedTuple):
    start: int
    end: int


class Search(ABC):
    """Offsets count bytes. A search over bytes reads them as Latin-1."""

    def __init__(self, over_bytes: bool) -> None:
        self._encoding = "latin-1" if over_bytes else "utf-8"
        # After each scan: the bytes and characters seen, the open places, and `pending_from`.
        self._history: list[tuple[int, int, list[int], int]] = [(0, 0, [], 0)]

    @property
    def pending_from(self) -> int:
        """No later match starts before this offset."""
        return self._history[-1][3]

    def pending_at(self, length: int) -> int:
        """What `pending_from` would be after `rewind(length)`."""
        return next((scan[3] for scan in reversed(self._history) if scan[0] <= length), 0)

    def scan(self, text: bytes, final: bool, after: int = -1) -> Span | None:
        """The match that starts first, of those that end past `after`.

        With `final`, assertions such as `$` take the text to be complete.
        """
        if self._encoding == "utf-8":
            chars, size = codecs.utf_8_decode(text, "surrogateescape", False)
        else:
            chars, size = codecs.latin_1_decode(text)

        def offset(index: int) -> int:
            return size - len(chars[index:].encode(self._encoding, "surrogateescape"))

        _, seen, begun, _ = self._history[-1]
        still_open = []
        for start in itertools.chain(begun, range(seen, len(chars) + 1)):
            end = self._probe(chars, start, final)
            if end == _OPEN:
                still_open += [start] if start < len(chars) else []
            elif end is not None and offset(end) > after:
                return Span(offset(start), offset(end))
        pending_from = offset(still_open[0]) if still_open else size
        self._history.append((len(text), len(chars), still_open, pending_from))
        return None

    def rewind(self, length: int) -> None:
        while self._history[-1][0] > length:
            self._history.pop()

    @abstractmethod
    def openers(self, vocabulary: Vocabulary) -> int | None:
        """The tokens in which a match can begin, and maybe more, as bits. `None` is all."""

    @abstractmethod
    def _probe(self, chars: str, start: int, final: bool) -> int | None:
        """Where a match from `start` ends; else `_OPEN` or `None`."""


class Phrases(Search):
    """Any number of literal texts. With `ignore_case` they are folded as Unicode says."""

    def __init__(self, phrases: Iterable[bytes], ignore_case: bool = False) -> None:
        super().__init__(over_bytes=not ignore_case)
        self._fold = str.casefold if ignore_case else str
        self._ignore_case = ignore_case
        decoded = (phrase.decode(self._encoding, "surrogateescape") for phrase in phrases)
        # With none a prefix of another, only a text's neighbours in this list can match it.
        self._sorted: list[str] = []
        for phrase in sorted(map(self._fold, decoded)):
            if not self._sorted or not phrase.startswith(self._sorted[-1]):
                self._sorted.append(phrase)
        self.longest = max(map(len, self._sorted))

    def openers(self, vocabulary: Vocabulary) -> int | None:
        beginnings = {phrase[:2] for phrase in self._sorted}
        if self._ignore_case:
            # Characters beyond ASCII fold in many ways, so every token with one is an opener.
            plain = {text if text.isascii() else text[0] for text in beginnings if text < "\x80"}
            beginnings = {"".join(cases) for text in plain for cases in _cases(text)}
        if len(beginnings) > _MAX_BEGINNINGS:
            return None
        found = _beyond_ascii(vocabulary) if self._ignore_case else 0
        for text in beginnings:
            found |= _may_open(vocabulary, text.encode("latin-1"))
        return found

    def _probe(self, chars: str, start: int, final: bool) -> int | None:
        tail = self._fold(chars[start : start + self.longest])
        index = bisect_right(self._sorted, tail)
        if index and tail.startswith(phrase := self._sorted[index - 1]):
            end = start + len(phrase)
            while len(self._fold(chars[start : end - 1])) >= len(phrase):  # as "ß" is "ss"
                end -= 1
            return end
        return _OPEN if index < len(self._sorted) and self._sorted[index].startswith(tail) else None


class Pattern(Search):
    """A pattern of the `regex` module: over text, or over bytes if it is bytes."""

    def __init__(self, source: str | bytes, ignore_case: bool = False) -> None:
        """Raises `regex.error`."""
        isolation.require_private()  # it may backtrack without end
        super().__init__(over_bytes=isinstance(source, bytes))
        flags = regex.IGNORECASE | regex.FULLCASE if ignore_case else 0
        if isinstance(source, bytes):
            source, flags = source.decode("latin-1"), flags | regex.ASCII
        self._whole = regex.compile(source, flags)
        if self._whole.flags & regex.REVERSE:
            raise regex.error("a pattern cannot match in reverse")
        # At the end of the text an assertion would answer too early. Here it needs a character.
        waiting = _ASSERTION.sub(lambda m: f"(?=(?s:.)){m[0]}" if m["ahead"] else m[0], source)
        self._growing = regex.compile(waiting, flags)

    @property
    def matches_nothing(self) -> bool:
        """Whether it matches the empty string."""
        return self._whole.match("") is not None

    def openers(self, vocabulary: Vocabulary) -> int | None:
        if regex.search(r"\(\?<[=!]", self._whole.pattern):
            return None
        found = _beyond_ascii(vocabulary)
        for byte in range(128):
            if any(self._probe(before + chr(byte), len(before), True) for before in ("", *"a \n")):
                found |= vocabulary.index.containing(bytes([byte]))
        return found

    def _probe(self, chars: str, start: int, final: bool) -> int | None:
        if final and (match := self._whole.match(chars, start)):
            return match.end()
        if match := self._growing.match(chars, start, partial=True):
            return _OPEN if match.partial else match.end()
        return None


def _cases(text: str) -> Iterable[tuple[str, ...]]:
    return itertools.product(*({char, char.upper()} for char in text))


@isolation.salted_cache(256)
def _may_open(vocabulary: Vocabulary, beginning: bytes) -> int:
    return vocabulary.index.containing(beginning) | vocabulary.index.ending_in(beginning[0])


@lru_cache(maxsize=4)
def _beyond_ascii(vocabulary: Vocabulary) -> int:
    found = 0
    for byte in range(128, 256):
        found |= vocabulary.index.containing(bytes([byte]))
    return found

"""Finds phrases and regexes in a text that grows, and sometimes shrinks. Stops and bans use it.

A search remembers the places where a match has begun, and reads the text only from there on.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import astuple

from vllm_aici.generation.finders import OPEN, Finder, beyond_ascii
from vllm_aici.generation.reading import Reading, compositions, is_mark
from vllm_aici.protocol import Value
from vllm_aici.vocabulary import Vocabulary


class Span(NamedTuple):
    start: int
    end: int


class _Progress(Value, frozen=True):
    """What a scan leaves for the next. Its indices count characters from `window` on."""

    length: int = 0  # of the text
    window: int = 0  # the offset from which the text must be read again
    begun: tuple[int, ...] = ()  # the indices where more text could make a match
    unseen: int = 0  # the first index that has not been tried
    pending_from: int = 0


class Search:
    """Offsets count bytes."""

    def __init__(self, finder: Finder, reading: Reading) -> None:
        self.finder = finder
        self._reading = reading
        self._minds_accents = reading.composes and not finder.is_ascii
        self._history = [_Progress()]
        self._skipped = -1

    @property
    def pending_from(self) -> int:
        """No later match starts before this offset."""
        return self._history[-1].pending_from

    def pending_at(self, length: int) -> int:
        """What `pending_from` would be after `rewind(length)`."""
        index = bisect_right(self._history, length, key=lambda progress: progress.length)
        return self._history[max(0, index - 1)].pending_from

    def scan(
        self, text: bytes | bytearray, final: bool, after: int = -1, before: float = math.inf
    ) -> Span | None:
        """The first match to start, of those that end past `after` and start ahead of `before`.

        With `final`, assertions such as `$` take the text to be complete.
        """
        _, window, begun, unseen, _ = astuple(self._history[-1])
        if self.finder.harmless and not text[window:].translate(None, self.finder.harmless):
            self._history.append(_Progress(len(text), len(text), pending_from=len(text)))
            return None
        passage = self._reading.read(text[window:])
        chars, still_open = passage.chars, []
        last = passage.place(max(0, len(chars) - 1)).char if self._minds_accents else len(chars)
        for start in itertools.chain(begun, range(unseen, len(chars) + 1)):
            end = self.finder.probe(chars, start, final)
            if end is None and start < len(chars) > last and self._awaits_mark(chars, start, last):
                end = OPEN
            if end is None or (end == OPEN and start == len(chars)):
                continue
            if before != math.inf and window + passage.place(start).byte >= before:
                break
            if end == OPEN:
                still_open.append(start)
            elif (offset := window + passage.place(end, round_up=True).byte) > after:
                span = Span(window + passage.place(start).byte, offset)
                if span != (self._skipped, self._skipped):
                    return span
        first = still_open[0] if still_open else len(chars)
        shift, moved = passage.place(max(0, min(first, last) - self.finder.reach))
        begun = tuple(start - shift for start in still_open)
        pending_from = window + passage.place(first).byte
        progress = _Progress(len(text), window + moved, begun, len(chars) - shift, pending_from)
        self._history.append(progress)
        return None

    def skip(self, text: bytes) -> None:
        """Begin after `text`. A match may start in it, but those that it has by itself are let be.

        A program's generations each begin after all the earlier ones, which are not read again.
        """
        memory = _latest_skipped(self.finder, self._reading)
        if memory and text.startswith(memory[0]):
            self._history = [memory[1]]
        self.scan(text, False, after=len(text))
        memory[:] = text, self._history[-1]
        self.scan(text, True, after=len(text))
        self._skipped = len(text)

    def rewind(self, length: int) -> None:
        while self._history[-1].length > length:
            self._history.pop()

    def openers(self, vocabulary: Vocabulary) -> int | None:
        """The tokens in which a match can begin, and maybe more, as bits. `None` is all."""
        found = self.finder.openers(vocabulary, self._reading)
        if found is None or not self._reading.composes:
            return found
        # Text that is not yet known to be JSON may prove to be, and an escape can spell anything.
        found |= vocabulary.index.containing(b"\\")
        for byte in _letters_that_may_open(self.finder) if self._minds_accents else ():
            found |= vocabulary.index.ending_in(byte)
        return found

    def _awaits_mark(self, chars: str, start: int, last: int) -> bool:
        """Whether a match may yet begin at `start`, once a mark joins the cluster at `last`."""
        probe = self.finder.probe
        if start < last and probe(chars[:last], start, False) != OPEN:
            return False
        if is_mark(chars[-1]):
            return True
        variants = (chars[:-1] + char for char in compositions(chars[-1]))
        return any(probe(variant, start, False) is not None for variant in variants)


def preload(vocabulary: Vocabulary) -> None:
    """Work out what every search for a regex needs, so that each sandbox need not."""
    beyond_ascii(vocabulary)
    for byte in range(128):
        compositions(chr(byte))


@lru_cache(maxsize=16)
def _latest_skipped(finder: Finder, reading: Reading) -> list[Any]:
    """Room for a text and the progress over it."""
    return []


@lru_cache(maxsize=16)
def _letters_that_may_open(finder: Finder) -> Iterable[int]:
    """The ASCII characters that an accent could turn into the beginning of a match."""
    return [
        byte
        for byte in range(128)
        if any(map(finder.may_begin, compositions(chr(byte)) | compositions(chr(byte).lower())))
    ]

"""Keeps phrases and matches of regexes out of a generation.

A ban compares what a reader sees: the text in NFC, and in JSON what the escapes stand for.
"""

import math
import re

from vllm_aici import isolation
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.finders import Finder, Pattern, Phrases
from vllm_aici.generation.instruction import Ban
from vllm_aici.generation.reading import Reading
from vllm_aici.generation.search import Search

# The most bytes that a text can spend on one byte of a phrase: decomposed, and then escaped.
_MAX_EXPANSION = 18
# From here on free text may be JSON, such as the arguments of a tool call.
_OBJECT = re.compile(rb'\{\s{0,64}"')
_OBJECT_BYTES = 66


def searches_for(ban: Ban, unescapes: bool = False) -> list[Search]:
    """Raises `ValueError` for a ban that cannot work."""
    finders = _finders(ban.phrases, ban.regexes, ban.ignore_case)
    return [
        Search(finder, reading._replace(unescapes=unescapes and reading.composes))
        for finder, reading in finders
    ]


@isolation.salted_cache(16)
def _finders(
    phrases: tuple[bytes, ...], regexes: tuple[str, ...], ignore_case: bool
) -> list[tuple[Finder, Reading]]:
    if b"" in phrases:
        raise ValueError("`phrases` has an empty string")
    composed, folded = Reading(composes=True), Reading(composes=True, folds=ignore_case)
    # A phrase that is no UTF-8 names bytes, and may be part of a character.
    binary = {phrase for phrase in phrases if phrase.decode(errors="ignore").encode() != phrase}
    groups = ({*phrases} - binary, folded), (binary, Reading("latin-1"))
    finders: list[tuple[Finder, Reading]] = [
        (Phrases(group, reading), reading) for group, reading in groups if group
    ]
    for source in regexes:
        try:
            pattern = Pattern(composed.normalized(source), ignore_case)
        except ValueError as error:
            raise ValueError(f"`regexes` has {source!r}: {error}") from None
        if pattern.matches_nothing:
            raise ValueError(f"`regexes` has {source!r}, which matches the empty string")
        # A regex ignores case one character for one, so it needs folded text to find "ss" in "ß".
        finders += [(pattern, reading) for reading in dict.fromkeys([composed, folded])]
    return finders


class BanCheck:
    """A `Check`. Unless the text `is_json`, it is read both ways once it may be."""

    def __init__(self, ban: Ban, is_json: bool = False) -> None:
        self.searches = searches_for(ban, unescapes=is_json)
        self.faults = 0
        self._ban = ban
        self._json_from = 0 if is_json else None  # the offset from which escapes are read
        self._plain = len(self.searches)
        if not is_json and _OBJECT.search(ban.before):
            self._json_from = 0
            self.searches += searches_for(ban, unescapes=True)
        kept = ban.before
        if ban.phrases and not ban.regexes:
            kept = kept[-_MAX_EXPANSION * max(map(len, ban.phrases)) :]
        self._text, self._shift = bytearray(kept), len(kept)
        for search in self.searches if kept else ():
            search.skip(kept)

    @property
    def pending_from(self) -> int:
        return min(search.pending_from for search in self.searches) - self._shift

    def pending_at(self, length: int) -> int:
        """What `pending_from` would be after `rewind(length)`."""
        return min(s.pending_at(self._shift + length) for s in self.searches) - self._shift

    def inspect(
        self, text: bytes | bytearray, final: bool, before: float = math.inf
    ) -> Fault | None:
        """Only a match that starts ahead of the offset `before` counts."""
        whole, shift, seen = self._text, self._shift, len(self._text)
        whole += text[seen - shift :]
        if self._json_from is None and _OBJECT.search(whole, max(0, seen - _OBJECT_BYTES)):
            self._json_from = seen
            self.searches += searches_for(self._ban, unescapes=True)
            for search in self.searches[self._plain :]:
                search.skip(bytes(whole[:seen]))
        span = None
        for search in self.searches:
            if found := search.scan(whole, final, before=shift + before):
                span = min(found, span or found)
        if span is None:
            return None
        self.faults += 1
        shown = whole[span.start : span.end].decode(errors="replace")[:100]
        reason = "a ban" if self._ban.secret else f"the ban on {shown!r}"
        # What follows a match can be what makes it one, so only this very text is ruled out.
        return Fault(span.start - shift, len(text) + final, reason, avoid=True)

    def rewind(self, length: int) -> None:
        del self._text[self._shift + length :]
        if self._json_from and self._json_from > len(self._text):
            self._json_from, self.searches[self._plain :] = None, []
        for search in self.searches:
            search.rewind(self._shift + length)

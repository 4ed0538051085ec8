"""Keeps phrases and matches of regexes out of a generation."""

import regex

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.instruction import Ban
from vllm_aici.generation.search import Pattern, Phrases, Search

_MAX_CHAR_BYTES = 4


def searches_for(ban: Ban) -> list[Search]:
    """Raises `ValueError` for a ban that cannot work."""
    if b"" in ban.phrases:
        raise ValueError("`phrases` has an empty string")
    searches: list[Search] = [Phrases(ban.phrases, ban.ignore_case)] if ban.phrases else []
    for source in ban.regexes:
        try:
            pattern = Pattern(source, ban.ignore_case)
        except regex.error as error:
            raise ValueError(f"`regexes` has {source!r}: {error}") from None
        if pattern.matches_nothing:
            raise ValueError(f"`regexes` has {source!r}, which matches the empty string")
        searches.append(pattern)
    return searches


class BanCheck:
    """A `Check`."""

    def __init__(self, ban: Ban) -> None:
        self.searches = searches_for(ban)
        self.faults = 0
        self._secret = ban.secret
        self._before = ban.before
        if ban.phrases and not ban.regexes:
            self._before = ban.before[-_MAX_CHAR_BYTES * 3 * max(map(len, ban.phrases)) :]
        self.inspect(b"", final=False)

    @property
    def pending_from(self) -> int:
        return min(search.pending_from for search in self.searches) - len(self._before)

    def inspect(self, text: bytes, final: bool) -> Fault | None:
        whole, old = self._before + text, len(self._before)
        spans = [span for search in self.searches if (span := search.scan(whole, final, old))]
        if not spans:
            return None
        self.faults += 1
        start, end = min(spans)
        shown = whole[start:end].decode(errors="replace")[:100]
        reason = "a ban" if self._secret else f"the ban on {shown!r}"
        # What follows a match can be what makes it one, so only this very text is ruled out.
        return Fault(start - old, len(text) + final, reason, avoid=True)

    def rewind(self, length: int) -> None:
        for search in self.searches:
            search.rewind(len(self._before) + length)

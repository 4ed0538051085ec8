"""What ends a generation."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from vllm_aici.generation.finders import Pattern, Phrases
from vllm_aici.generation.reading import Reading
from vllm_aici.generation.search import Search

_AS_BYTES = Reading("latin-1")

Reason = Literal[
    "eos",
    "constraint",
    "stop_at",
    "stop_regex",
    "followed_by",
    "max_tokens",
    "max_bytes",
    "max_words",
]


class Stop(Struct, frozen=True):
    """How a generation ended."""

    reason: Reason
    complete: bool  # whether the text satisfies the constraint; with none, whether no limit cut it
    match: str | int | None = None  # the text or the id that stopped it


class Match(Struct, frozen=True):
    start: int
    text: bytes
    reason: Reason


class Stops:
    """The texts and the pattern that end a generation."""

    def __init__(
        self, texts: Iterable[bytes], pattern: str | bytes | None = None, closer: bytes = b""
    ) -> None:
        self._texts: dict[bytes, Reason] = dict.fromkeys(texts, "stop_at")
        if b"" in self._texts:
            raise ValueError("stop_at cannot hold an empty string")
        if closer:
            self._texts[closer] = "followed_by"
        self.searches = [Search(Phrases(self._texts, _AS_BYTES), _AS_BYTES)] if self._texts else []
        if pattern is not None:
            self.searches.append(_search_for(pattern))
        #: Whether a match can begin in one token and end in another.
        self.spans_tokens = pattern is not None or any(len(text) > 1 for text in self._texts)

    def pending_from(self, length: int) -> int:
        """No future match starts before this offset of the first `length` bytes."""
        return min((search.pending_at(length) for search in self.searches), default=length)

    def find(self, text: bytes | bytearray, after: int = -1) -> Match | None:
        """A match that ends past `after`. Each `text` goes on from the last, unless it is rewound.

        Of several texts, the first to end counts, and then the first listed, as in vLLM. A pattern
        takes the end of `text` for the end of the whole, and counts if it starts earlier.
        """
        matches = []
        for search in self.searches:
            if (span := search.scan(text, True, after)) is None:
                continue
            if isinstance(search.finder, Pattern):
                matches.append(Match(span.start, bytes(text[span.start : span.end]), "stop_regex"))
                continue
            places = (
                Match(text.find(stop, max(span.start, after + 1 - len(stop))), stop, reason)
                for stop, reason in self._texts.items()
            )
            found = (match for match in places if match.start >= 0)
            matches.append(min(found, key=lambda match: match.start + len(match.text)))
        return min(matches, key=lambda match: match.start, default=None)

    def rewind(self, length: int) -> None:
        for search in self.searches:
            search.rewind(length)


def _search_for(source: str | bytes) -> Search:
    try:
        pattern = Pattern(source if isinstance(source, str) else "(?a)" + source.decode("latin-1"))
    except ValueError as error:
        raise RuntimeError(f"invalid stop_regex: {error}") from None
    if pattern.matches_nothing:
        raise ValueError("stop_regex matches the empty string")
    return Search(pattern, Reading() if isinstance(source, str) else _AS_BYTES)

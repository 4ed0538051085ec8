"""Values that are copied out of a document, and the places where they stand in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from vllm_aici.generation import quotes
from vllm_aici.generation.schema.dialects import QUOTE

#: In a type's JSON Schema, this marks a `Span`.
SPAN = "x-span"
# Sources that are longer together are offered to the model in fewer forms.
_MAX_OFFERED_CHARS = 120_000


@dataclass(frozen=True)
class Quote:
    """In `Annotated[str, Quote()]`: a verbatim span of `gen`'s `source`."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        return {**handler(core_schema), QUOTE: True}


@dataclass(frozen=True)
class Span:
    """A quote with its place: `text` is the source's characters from `start` to `end`."""

    text: str
    source: str | None  # its name, if `gen` was given its sources by name
    start: int
    end: int

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = handler(core_schema)
        handler.resolve_ref_schema(schema)[SPAN] = True
        return schema


class Sources:
    """A model seldom copies a line break, and often changes case. It still means the same words."""

    def __init__(self, source: str | Mapping[str, str] | None) -> None:
        self.are_given = source is not None
        named: Mapping[Any, Any] = source if isinstance(source, Mapping) else {None: source or ""}
        for name, text in named.items():
            if not isinstance(text, str):
                raise TypeError(f"a source must be a str, not {type(text).__name__}")
            if isinstance(source, Mapping) and not isinstance(name, str):
                raise TypeError(f"a source's name must be a str, not {type(name).__name__}")
        self._texts = [_Text(name, text) for name, text in named.items() if text.strip()]
        self.texts = [each.text for each in self._texts]

    @cached_property
    def offered(self) -> list[str]:
        """The texts that the model may copy from: as they are, and as it may write them."""
        found = dict.fromkeys(self.texts)
        for change in _as_it_is, _capitalized, _lowered:
            lines = (" ".join(text.split()) for text in self.texts)
            more = found | {"".join(map(change, quotes.words(line))): None for line in lines}
            if sum(map(len, more)) > _MAX_OFFERED_CHARS:
                break
            found = more
        return list(found)

    def find(self, written: str) -> Span | None:
        """The first place that has it exactly; or else its words, in any case and punctuation."""
        words = quotes.words(written.strip())
        for fold in _FOLDS:
            for text in self._texts:
                if span := text.find(words, fold):
                    return span
        return None


def _as_it_is(word: str) -> str:
    return word


def _capitalized(word: str) -> str:
    return word[0].upper() + word[1:]


def _lowered(word: str) -> str:
    return word.lower()


# Ever looser ways to compare words. Those that a fold makes empty are passed over.
_FOLDS: tuple[Callable[[str], str], ...] = (
    _as_it_is,
    str.strip,
    lambda word: word.strip().upper().casefold(),
    lambda word: word.upper().casefold() if word[0].isalnum() else "",
)


class _Text:
    def __init__(self, name: str | None, text: str) -> None:
        self.name, self.text = name, text
        self._folded: dict[Callable[[str], str], tuple[str, list[tuple[int, int]]]] = {}

    def find(self, words: list[str], fold: Callable[[str], str]) -> Span | None:
        if not (wanted := [ascii(word) for word in map(fold, words) if word]):
            return None
        if fold not in self._folded:
            kept = [(ascii(word), place) for word, place in self._words(fold) if word]
            self._folded[fold] = _lines(word for word, _ in kept), [place for _, place in kept]
        lines, places = self._folded[fold]
        if (found := lines.find(_lines(wanted))) < 0:
            return None
        first = lines.count("\n", 0, found)
        start, end = places[first][0], places[first + len(wanted) - 1][1]
        return Span(self.text[start:end], self.name, start, end)

    def _words(self, fold: Callable[[str], str]) -> Iterator[tuple[str, tuple[int, int]]]:
        words = quotes.words(self.text)
        return zip(map(fold, words), pairwise(accumulate(map(len, words), initial=0)), strict=True)


def _lines(words: Iterable[str]) -> str:
    """One to a line, so that a search finds only whole words. `ascii` leaves none a line break."""
    return "\n" + "".join(f"{word}\n" for word in words)

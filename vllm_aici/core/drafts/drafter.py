"""Guesses at one sequence's next text: from a prediction, from its layout, and from its context.

It works on bytes, since a reply seldom spells a text in the tokens that its source has.
"""

import copy
import re
from array import array

from vllm_aici.core.drafts import layouts
from vllm_aici.core.drafts.layouts import Layout, Place
from vllm_aici.core.drafts.sources import (
    TAIL_BYTES,
    TOKEN_BYTES,
    Allowance,
    Record,
    Source,
    common_length,
)
from vllm_aici.protocol import MAX_DRAFTS, Value
from vllm_aici.vocabulary import Vocabulary

# Text is copied from at most this many tokens before the first guess.
MAX_COPIED_CONTEXT = 1 << 15
# Reading more tokens than these into a skeleton would hold up the engine.
_MAX_LAID_OUT_AT_ONCE = 1024
_GUESS_BYTES = 6 * MAX_DRAFTS
# These kinds of guess are better than their matches are long, by about so many bytes.
_PREDICTED, _LAID_OUT, _QUOTED, _CHOSEN, _PERHAPS = 8, 32, 12, 32, 8
# A shorter value that is copied probably ends where its source's clause does, or, if it
# begins with a capital, where the words with capitals do.
_LONG_VALUE_BYTES = 48
_CLAUSE_END = re.compile(rb"[,.;:!?)](?:\s|$)|[\n\"]")
_NAME_END = re.compile(_CLAUSE_END.pattern + rb"| [a-z(]")
_DIGITS = re.compile(rb"(?:[.]?\d)*")
_ESCAPES = [(b"\\", b"\\\\"), (b'"', b'\\"'), (b"\n", b"\\n"), (b"\t", b"\\t")]


class Piece(Value, frozen=True):
    """A part of a guess. One with no text stands for the chance that the next one comes at all."""

    text: bytes
    matched: int  # the bytes of evidence for it
    record: Record

    @property
    def chance(self) -> float:
        """That each of its tokens is right, if those before it are."""
        return self.record.chance(self.matched)


class _Mark(Value, frozen=True):
    """What had been read once the context had `tokens` tokens."""

    tokens: int
    text: int
    skeleton: int
    place: Place


class Drafter:
    """Positions count the tokens of the sequence's `context`."""

    def __init__(self) -> None:
        self.allowance = Allowance()
        self.copies = False  # from anywhere in the context, with or without a layout
        self.requested: Source | None = None  # the request's prediction
        self.given: Source | None = None  # the controller's
        self._layout: Layout | None = None
        self._layout_start = 0
        self._text = bytearray()
        self._context = Source(self._text)
        self._skeleton = bytearray()
        self._marks: list[_Mark] = []
        self._guess: list[Piece] = []
        self._guessed_at = 0  # in `_text`

    @property
    def is_idle(self) -> bool:
        return not (self.copies or self.requested or self.given or self._layout)

    @property
    def follows_request(self) -> bool:
        """Whether the latest guess came from the request's prediction."""
        source = self.requested
        return source is not None and any(piece.record is source.record for piece in self._guess)

    def lay_out(self, layout: Layout | None, start: int) -> None:
        """A text with this layout, or with none, began at the position `start`."""
        self.rewind(start)
        self._layout, self._layout_start, self._guess = layout, start, []

    def rewind(self, length: int) -> None:
        """The context was cut to `length` tokens."""
        if length < self._layout_start:
            self._layout, self._layout_start = None, 0
        while self._marks and self._marks[-1].tokens > length:
            self._marks.pop()
            self._guess = []

    def fork(self) -> "Drafter":
        child = copy.copy(self)
        for name in "allowance", "requested", "given", "_text", "_skeleton", "_marks":
            setattr(child, name, copy.copy(getattr(self, name)))
        child._context = Source(child._text)
        return child

    def guess(self, context: "array[int]", vocabulary: Vocabulary) -> list[Piece]:
        """What will probably follow `context`."""
        if self._guess and self._marks[-1].tokens == len(context):
            return self._guess
        place = self._read(context, vocabulary)
        self._judge()
        predictions = filter(None, [self.requested, self.given])
        guesses = [self._predicted(source, context, vocabulary) for source in predictions]
        if self._layout and place.depth:
            guesses.append(self._in_json(self._layout, place))
        elif self._layout and self._layout.keys and len(context) == self._layout_start:
            guesses.append(self._perhaps_laid_out(self._layout, self._layout.starts))
        elif self._layout or self.copies or (self.requested and _is_doubtful(guesses[0])):
            guesses.append(self._copied())
        self._guess = max(filter(None, guesses), key=lambda pieces: pieces[0].chance, default=[])
        self._guessed_at = len(self._text)
        return self._guess

    def _read(self, context: "array[int]", vocabulary: Vocabulary) -> Place:
        """Bring the text and its skeleton up to the end of `context`."""
        text, skeleton, marks = self._text, self._skeleton, self._marks
        mark = marks[-1] if marks else _Mark(0, 0, 0, Place(0))
        del text[mark.text :], skeleton[mark.skeleton :]
        self.allowance.earn(len(context) - mark.tokens)
        start, place = max(mark.tokens, self._layout_start), mark.place
        if len(context) - start > _MAX_LAID_OUT_AT_ONCE:
            self._layout = None
        first = max(mark.tokens, len(context) - MAX_COPIED_CONTEXT)
        text += _spelled(context[first:start], vocabulary)
        if self._layout is None or mark.tokens <= self._layout_start:
            place = Place(len(text))
        text += _spelled(context[max(first, start) :], vocabulary)
        while self._layout and place.offset < len(text):
            length, before = len(skeleton), place
            place = layouts.read(text, place, skeleton, self._layout.keys)
            if not place.depth and len(skeleton) > length:
                self._layout.learn(skeleton)
            elif place == before:
                break
        if len(context) > mark.tokens:
            marks.append(_Mark(len(context), len(text), len(skeleton), place))
        return place

    def _judge(self) -> None:
        """Enter the last guess in its records, whether or not it became a draft."""
        written = bytes(self._text[self._guessed_at : self._guessed_at + 4 * _GUESS_BYTES])
        for index, piece in enumerate(self._guess):
            text, matched, record = piece.text, piece.matched, piece.record
            if written and not text:
                came = self._guess[index + 1].text[0] == written[0]
                record.add(matched, TOKEN_BYTES * came, not came)
                if not came:
                    break
            held = common_length(text, written)
            missed = held < min(len(text), len(written))
            record.add(matched, held, missed)
            if held < len(text):
                break
            written = written[held:]

    def _predicted(
        self, source: Source, context: "array[int]", vocabulary: Vocabulary
    ) -> list[Piece]:
        tail = bytes(self._text[-TAIL_BYTES:])
        has_just_begun = len(context) - source.start <= TAIL_BYTES
        if has_just_begun and source.text.startswith(
            written := _spelled(context[source.start :], vocabulary)
        ):
            end, length = len(written), TAIL_BYTES
        elif match := source.find(tail, len(source.text), self.allowance):
            end, length = match
        else:
            return []
        following = bytes(source.text[end : end + _GUESS_BYTES])
        return [Piece(following, length + _PREDICTED, source.record)] if following else []

    def _copied(self) -> list[Piece]:
        text, source = self._text, self._context
        if not (match := source.find(bytes(text[-TAIL_BYTES:]), len(text) - 1, self.allowance)):
            return []
        following = bytes(text[match.end : match.end + _GUESS_BYTES])
        return [Piece(following, match.length // 2, source.record)]

    def _in_json(self, layout: Layout, place: Place) -> list[Piece]:
        text = self._text
        if place.value_start is None:
            begun = bytes(text[place.offset :])
            # What looked like the start of a key may be that of a value in an array.
            return self._laid_out(layout, begun) or self._value(layout, place.offset + 1, True)
        return self._value(layout, place.value_start, place.in_string)

    def _laid_out(self, layout: Layout, begun: bytes) -> list[Piece]:
        following, length = layout.after(self._skeleton, begun)
        return [Piece(following, length + _LAID_OUT, layout.record)] if following else []

    def _value(self, layout: Layout, start: int, is_string: bool) -> list[Piece]:
        """The rest of the value that began at `start`, copied from the text before it."""
        text = self._text
        if start >= len(text):
            return []
        is_short = len(text) - start < _LONG_VALUE_BYTES
        if is_string and is_short and (rest := layout.rest_of_constant(text[start:])) is not None:
            chosen = [Piece(rest, _CHOSEN, layout.choices)] if rest else []
            return chosen + self._perhaps_laid_out(layout, layout.ends)
        # With a space before it, a value is found at the start of a word if it can be.
        tail = (b" " + text[max(start, len(text) - 2 * TAIL_BYTES) :])[-2 * TAIL_BYTES :]
        for plain, escaped in reversed(_ESCAPES):
            tail = tail.replace(escaped, plain)
        match = self._context.find(tail[-TAIL_BYTES:], start, self.allowance)
        rest = bytes(text[match.end : match.end + _GUESS_BYTES]) if match else b""
        length = match.length if match else 0
        is_whole = length >= min(len(tail) - 1, TAIL_BYTES)
        ends_here = None
        if not is_string:
            digits = _DIGITS.match(rest) if is_whole else None
            ends_here = digits.end() if digits else 0
        elif is_short and is_whole:
            end = _NAME_END if text[start : start + 1].isupper() else _CLAUSE_END
            ends_here = clause.start() if (clause := end.search(rest)) else None
        rest = rest[:ends_here]
        for plain, escaped in _ESCAPES:
            rest = rest.replace(plain, escaped)
        evidence = length + _QUOTED if is_whole else length // 2
        pieces = [Piece(rest, evidence, layout.copies)] if rest else []
        if ends_here is not None:
            pieces += self._perhaps_laid_out(layout, layout.ends)
        return pieces

    def _perhaps_laid_out(self, layout: Layout, record: Record) -> list[Piece]:
        after = self._laid_out(layout, b"")
        return after and [Piece(b"", _PERHAPS, record), *after]


def _is_doubtful(guess: list[Piece]) -> bool:
    return not guess or guess[0].chance < 0.5


def _spelled(tokens: "array[int]", vocabulary: Vocabulary) -> bytes:
    """A prompt may hold ids past the vocabulary, such as an image's."""
    texts = vocabulary.tokens
    return b"".join([texts[token] for token in tokens if token < len(texts)])

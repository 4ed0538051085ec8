"""The text that a generation has produced so far, and its tokens."""

import re
from bisect import bisect_right

from vllm_aici.protocol import Splice
from vllm_aici.vocabulary import Vocabulary

_WORD_START = re.compile(rb"(?<=\s)\S")


class Output:
    """The tokens first spell `lead`, the bytes that `heal` removed. `text` leaves those out."""

    def __init__(self, vocabulary: Vocabulary, lead: bytes) -> None:
        self._vocabulary = vocabulary
        self._lead = lead
        self.owed = lead  # the part of it that no token has spelled yet
        self.text = bytearray()
        self.tokens: list[int] = []
        self._of_lead = 0  # the tokens that only spell the lead
        self._ends: list[int] = []  # of each token in `text`; at most 0 within the lead
        self._words = 0  # in the first `_counted` bytes
        self._counted = 0
        self.sent: list[int] = []  # what the sequence holds, which `catch_up` brings in line
        self._agreed = 0  # so many of those are known to be the first of `tokens`

    @property
    def count(self) -> int:
        """The tokens that do more than spell the lead."""
        return len(self.tokens) - self._of_lead

    @property
    def whole_length(self) -> int:
        """That of the text without an unfinished last character."""
        end = self.text[-3:]
        if not _bytes_missing(end):
            return len(self.text)
        return len(self.text) - len(end) + len(end.rstrip(bytes(range(0x80, 0xC0)))) - 1

    def piece(self, token: int) -> bytes:
        """What `token` would add to the text."""
        return self._vocabulary.token_bytes(token)[len(self.owed) :]

    def append(self, token: int) -> None:
        piece = self._vocabulary.token_bytes(token)
        if owed := self.owed:
            piece, self.owed = piece[len(owed) :], owed[len(piece) :]
            self._of_lead += not piece
        self.text += piece
        self.tokens.append(token)
        self._ends.append(len(self.text) - len(self.owed))

    def passes_bytes(self, token: int, limit: int) -> bool:
        """Whether `token` would take the text past it, or begin a character that would."""
        piece = self.piece(token)
        return len(self.text) + len(piece) + _bytes_missing(self.text[-3:] + piece) > limit

    def passes_words(self, token: int, limit: int) -> bool:
        self._words += self._words_in(self.text[self._counted :], self._counted)
        self._counted = len(self.text)
        return self._words + self._words_in(self.piece(token), self._counted) > limit

    def _words_in(self, piece: bytes | bytearray, offset: int) -> int:
        return len(_WORD_START.findall((self.text[offset - 1 : offset] or b" ") + piece))

    def length_of(self, count: int) -> int:
        """The offset of the text at which the first `count` tokens end; negative in the lead."""
        return self._ends[count - 1] if count else -len(self._lead)

    def between(self, start: int, end: int) -> bytes:
        """The bytes between two offsets, which may lie in the lead."""
        lead = self._lead[len(self._lead) + start : len(self._lead) + end] if start < 0 else b""
        return lead + self.text[max(0, start) : max(0, end)]

    def keep(self, count: int) -> None:
        """Drop all but the first `count` tokens."""
        end = self.length_of(count)
        if self._counted > (length := max(0, end)):
            self._words -= self._words_in(self.text[length : self._counted], length)
            self._counted = length
        del self.tokens[count:], self._ends[count:], self.text[length:]
        self.owed = self._lead[len(self._lead) + end :]
        self._of_lead = min(self._of_lead, count)
        self._agreed = min(self._agreed, count)

    def tokens_before(self, offset: int) -> int:
        """How many tokens lie wholly before this offset of the text."""
        return bisect_right(self._ends, offset)

    def cut(self, offset: int) -> None:
        """Keep the text before `offset`. A token that it splits is spelled anew."""
        kept = self.tokens_before(offset)
        rest = self.between(self.length_of(kept), offset)
        self.keep(kept)
        for token in self._vocabulary.tokenize(rest, special=False):
            self.append(token)

    def catch_up(self, ending: list[int]) -> Splice | None:
        """The smallest edit that makes the sequence hold the tokens, and then `ending`."""
        first = self._agreed
        wanted, sent = self.tokens[first:] + ending, self.sent[first:]
        self._agreed = len(self.tokens)
        if wanted == sent:
            return None
        pairs = enumerate(zip(wanted, sent, strict=False))
        same = next((i for i, (ours, its) in pairs if ours != its), min(len(wanted), len(sent)))
        self.sent[first:] = wanted
        return Splice(len(sent) - same, wanted[same:])

    def result(self) -> list[int]:
        """Tokens that spell `text`."""
        if not self._lead:
            return list(self.tokens)
        first = self._of_lead
        if first == len(self.tokens) or (first and self._ends[first - 1] == 0):
            return self.tokens[first:]
        straddling = bytes(self.text[: self._ends[first]])
        return self._vocabulary.tokenize(straddling, special=False) + self.tokens[first + 1 :]


def _bytes_missing(text: bytearray) -> int:
    """How many bytes the last UTF-8 character still lacks."""
    for present, byte in enumerate(reversed(text[-3:]), 1):
        if not 0x80 <= byte < 0xC0:  # the character's first byte, which tells its length
            return max(0, 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0) - present)
    return 0

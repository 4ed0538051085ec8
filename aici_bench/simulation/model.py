"""The simulated model's choice of tokens: deterministic, plausible, and cheap at any mask."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

_PROSE = " the river ran past old stone houses and under a bridge where people stood to watch boats"
_CLOSERS = b'",', b'"}', b'"'
_CLOSE_EVERY = 7
# A mask that rules out prose mostly leaves few tokens. Where it leaves many, these are enough.
_SEARCHED_WORDS = 256
_RECOGNISED_BYTES = 160
_NGRAM_LENGTHS = 4, 3, 2


@dataclass
class Recital:
    """A recorded reply, and how a request has gone on from its prompt."""

    text: bytes
    tokens: list[int]  # of the text, and then an EOS
    prompt: Sequence[int]
    written: list[int]

    def looked_up(self, count: int) -> list[int]:
        """As n-gram speculation drafts: what followed the longest earlier match of the end."""
        tokens = [*self.prompt, *self.written]
        text = "".join(map(chr, tokens))
        for length in _NGRAM_LENGTHS:
            if (start := text.find(text[-length:], 0, -1)) >= 0:
                return tokens[start + length : start + length + count]
        return []


class Model:
    """Recites the recorded reply to a prompt that has one, for as long as the mask allows.

    Elsewhere it says prose, closes a quotation now and then, and otherwise says the longest allowed
    token. A real model also spells fixed text in long tokens, so baselines take no needless steps.
    """

    def __init__(self, pieces: Sequence[bytes], replies: Mapping[str, list[int]]) -> None:
        """`pieces` has each token's bytes, and none for a special token.

        `replies` has, by the end of a prompt, the tokens of its reply and then an EOS.
        """
        self._pieces = pieces
        self._replies = {end.encode()[-_RECOGNISED_BYTES:]: reply for end, reply in replies.items()}
        self._ids = ids = {piece: token for token, piece in enumerate(pieces)}
        self._prose = [ids[f" {word}".encode()] for word in _PROSE.split()]
        self._closers = [ids[closer] for closer in _CLOSERS]
        self._longest: dict[int, int] = {}
        # JSON grammars allow white space without end, so it ranks below even EOS.
        self._rank = np.array([-1 if piece.isspace() else len(piece.strip()) for piece in pieces])

    def recital_for(self, prompt: Sequence[int], written: Sequence[int]) -> Recital | None:
        text = self._text_of(prompt[-_RECOGNISED_BYTES:])
        reply = next((reply for end, reply in self._replies.items() if text.endswith(end)), None)
        if reply is None:
            return None
        return Recital(self._text_of(reply), reply, [*map(int, prompt)], [*map(int, written)])

    def token(self, position: int, mask: np.ndarray | None, recital: Recital | None = None) -> int:
        """`mask` is a row of vLLM's bitmask."""
        word = self._prose[position % len(self._prose)]
        usual = (word,) if position % _CLOSE_EVERY else (*self._closers, word)
        for token in chain(self._recited(recital) if recital else (), usual):
            if mask is None or mask.item(token >> 5) >> (token & 31) & 1:
                return token
        assert mask is not None
        # Searching takes the engine's thread longer than a real device would hold it up.
        if (key := zlib.crc32(mask)) not in self._longest:
            self._longest[key] = self._search(mask)
        return self._longest[key]

    def _recited(self, recital: Recital) -> Iterator[int]:
        """The tokens that go on with the recorded text, the likeliest first."""
        count = len(recital.written)
        if recital.tokens[:count] == recital.written:
            yield from recital.tokens[count : count + 1]
        if recital.text.startswith(written := self._text_of(recital.written)):
            rest = recital.text[len(written) :]
            starts = (rest[:length] for length in range(min(len(rest), 32), 0, -1))
            yield from (self._ids[start] for start in starts if start in self._ids)
            yield from () if rest else recital.tokens[-1:]

    def _text_of(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._pieces.__getitem__, tokens))

    def _search(self, mask: np.ndarray) -> int:
        words = np.flatnonzero(mask != 0)[:_SEARCHED_WORDS]
        bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
        allowed = words[bits >> 5] * 32 + (bits & 31)
        return int(allowed[self._rank[allowed].argmax()])

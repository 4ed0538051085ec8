"""The simulated model's choice of tokens: deterministic, plausible, and cheap at any mask."""

import zlib
from collections.abc import Sequence

import numpy as np

_PROSE = " the river ran past old stone houses and under a bridge where people stood to watch boats"
_CLOSERS = b'",', b'"}', b'"'
_CLOSE_EVERY = 7
# A mask that rules out prose mostly leaves few tokens. Where it leaves many, these are enough.
_SEARCHED_WORDS = 256


class Model:
    """Says prose, closes a quotation now and then, and otherwise says the longest allowed token.

    A real model also spells fixed text in long tokens, so baselines take no needless steps.
    """

    def __init__(self, pieces: Sequence[bytes]) -> None:
        """`pieces` has each token's bytes, and none for a special token."""
        ids = {piece: token for token, piece in enumerate(pieces)}
        self._prose = [ids[f" {word}".encode()] for word in _PROSE.split()]
        self._closers = [ids[closer] for closer in _CLOSERS]
        self._longest: dict[int, int] = {}
        # JSON grammars allow white space without end, so it ranks below even EOS.
        self._rank = np.array([-1 if piece.isspace() else len(piece.strip()) for piece in pieces])

    def token(self, position: int, mask: np.ndarray | None) -> int:
        """`mask` is a row of vLLM's bitmask."""
        word = self._prose[position % len(self._prose)]
        for token in (word,) if position % _CLOSE_EVERY else (*self._closers, word):
            if mask is None or mask.item(token >> 5) >> (token & 31) & 1:
                return token
        assert mask is not None
        # Searching takes the engine's thread longer than a real device would hold it up.
        if (key := zlib.crc32(mask)) not in self._longest:
            self._longest[key] = self._search(mask)
        return self._longest[key]

    def _search(self, mask: np.ndarray) -> int:
        words = np.flatnonzero(mask != 0)[:_SEARCHED_WORDS]
        bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
        allowed = words[bits >> 5] * 32 + (bits & 31)
        return int(allowed[self._rank[allowed].argmax()])

"""Finding tokens by their bytes. Sets of tokens are ints here: bit `t` stands for token `t`."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate


def bit_set(tokens: Iterable[int], size: int) -> int:
    bits = bytearray((size + 7) // 8)
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return int.from_bytes(bits, "little")


class Spellings:
    """The tokens that have bytes, sorted by them. A dict would be ten times the size."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        ordinary = (token for token, text in enumerate(tokens) if text)
        self.ids = array("i", sorted(ordinary, key=tokens.__getitem__))
        self.longest = max(map(len, tokens))
        self._texts = [tokens[token] for token in self.ids]

    def exactly(self, text: bytes) -> Sequence[int]:
        """Lowest first. There are several where a byte has a fallback token too."""
        return self.ids[bisect_left(self._texts, text) : bisect_right(self._texts, text)]

    def starting_with(self, piece: bytes) -> Sequence[int]:
        """Those that spell `piece` exactly come first."""
        end = bisect_right(self._texts, piece, key=lambda text: text[: len(piece)])
        return self.ids[bisect_left(self._texts, piece) : end]

    def longest_in(self, text: bytes, start: int) -> int | None:
        """The longest token that `text` has at `start`."""
        piece = text[start : start + self.longest]
        while piece and (after := bisect_right(self._texts, piece)):
            nearest = self._texts[after - 1]
            if piece.startswith(nearest):
                return self.ids[after - 1]
            # Any token that fits sorts before `nearest`, and so is a prefix of both.
            pairs = zip(piece, nearest, strict=False)
            piece = piece[: next(i for i, (ours, its) in enumerate(pairs) if ours != its)]
        return None


class TokenIndex:
    """A search costs time in proportion to its matches. Single bytes, with most, are tabulated."""

    def __init__(self, tokens: Sequence[bytes], spellings: Spellings) -> None:
        self._size = len(tokens)
        self._spellings = spellings
        self._joined = b"".join(tokens)
        self._ends = array("q", accumulate(map(len, tokens)))
        self.longest = spellings.longest

        holders = [array("i") for _ in range(256)]
        for token, text in enumerate(tokens):
            for byte in text:
                holders[byte].append(token)
        self._containing = [bit_set(ids, self._size) for ids in holders]
        enders = [array("i") for _ in range(256)]
        for token in spellings.ids:
            enders[tokens[token][-1]].append(token)
        self._ending = [bit_set(ids, self._size) for ids in enders]
        self._starting = [
            bit_set(spellings.starting_with(bytes([byte])), self._size) for byte in range(256)
        ]

    def starting_with(self, piece: bytes) -> int:
        if len(piece) == 1:
            return self._starting[piece[0]]
        return bit_set(self._spellings.starting_with(piece), self._size)

    def ending_in(self, byte: int) -> int:
        return self._ending[byte]

    def extending(self, piece: bytes) -> int:
        """The tokens that start with `piece` and go on."""
        spelled = self._spellings.exactly(piece)
        if len(piece) == 1:
            return self._starting[piece[0]] & ~sum(1 << token for token in spelled)
        longer = self._spellings.starting_with(piece)[len(spelled) :]
        return bit_set(longer, self._size) if longer else 0

    def containing(self, piece: bytes) -> int:
        if len(piece) == 1:
            return self._containing[piece[0]]
        return bit_set(self._holders(piece) if piece else self._spellings.ids, self._size)

    def prefixes_of(self, text: bytes) -> int:
        lengths = range(1, min(len(text), self.longest) + 1)
        return bit_set((t for n in lengths for t in self._spellings.exactly(text[:n])), self._size)

    def _holders(self, piece: bytes) -> Iterator[int]:
        start = 0
        while (start := self._joined.find(piece, start)) >= 0:
            token = bisect_right(self._ends, start)
            if start + len(piece) <= self._ends[token]:
                yield token
            start = self._ends[token]

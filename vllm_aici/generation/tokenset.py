"""A mutable set of token ids."""

from collections.abc import Iterator
from operator import index

from vllm_aici.protocol import mask_bytes


class TokenSet:
    """One flag for each of `size` tokens, all false at first. `len` is `size`, as in AICI.

    `bits` is the set in the protocol's mask layout. Change it in place, and keep its length.
    """

    __slots__ = ("bits", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.bits = bytearray(mask_bytes(size))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, token: int) -> bool:
        token = self._checked(token)
        return bool(self.bits[token >> 3] >> (token & 7) & 1)

    def __setitem__(self, token: int, allowed: bool) -> None:
        token = self._checked(token)
        if allowed:
            self.bits[token >> 3] |= 1 << (token & 7)
        else:
            self.bits[token >> 3] &= ~(1 << (token & 7))

    def __contains__(self, token: int) -> bool:
        return 0 <= token < self.size and self[token]

    def __repr__(self) -> str:
        return f"TokenSet({self.num_set()} of {self.size})"

    def set_all(self, allowed: bool) -> None:
        self._store((1 << self.size) - 1 if allowed else 0)

    def num_set(self) -> int:
        return _number(self.bits).bit_count()

    def ids(self) -> Iterator[int]:
        """The tokens in the set, lowest first."""
        digits = f"{_number(self.bits):b}"[::-1]
        token = -1
        while (token := digits.find("1", token + 1)) >= 0:
            yield token

    def add_mask(self, mask: bytes | bytearray) -> None:
        self._store(_number(self.bits) | _number(mask))

    def remove_mask(self, mask: bytes | bytearray) -> None:
        self._store(_number(self.bits) & ~_number(mask))

    def _store(self, number: int) -> None:
        self.bits[:] = number.to_bytes(len(self.bits), "little")

    def _checked(self, token: int) -> int:
        token = index(token)
        if not 0 <= token < self.size:
            raise IndexError(f"token {token} is outside the vocabulary of {self.size}")
        return token


def _number(mask: bytes | bytearray) -> int:
    return int.from_bytes(mask, "little")

"""Tokens in four bytes each. A list takes ten times that, and milliseconds for a long prompt."""

from array import array
from typing import Any, Self


class PackedTokens(array):
    """Its slices are lists, and it takes lists."""

    def __new__(cls, packed: bytes = b"") -> Self:
        return super().__new__(cls, "i", packed)  # type: ignore[call-arg,return-value]

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found.tolist() if type(index) is slice else found

    def __setitem__(self, index: Any, tokens: Any) -> None:
        super().__setitem__(index, array("i", tokens))

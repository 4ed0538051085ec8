"""Rules that a mask cannot state. They are checked on the text, and enforced by going back."""

from typing import NamedTuple, Protocol


class Fault(NamedTuple):
    """What is wrong with a text. Offsets count bytes."""

    start: int  # generation goes back to the token that holds this offset
    end: int  # no text may begin with `text[:end]`. Past the text's end: it may not end there
    reason: str  # shown if nothing else can be written
    avoid: bool = False  # first try other tokens at `start`


class Check(Protocol):
    @property
    def pending_from(self) -> int:
        """No later fault starts before this offset, so the text before it can be streamed."""

    def inspect(self, text: bytes, final: bool) -> Fault | None:
        """Called after each token, and with `final` before a complete text ends.

        It raises `RuntimeError` to give up.
        """

    def rewind(self, length: int) -> None:
        """The text was cut to `length`."""


class Resumed:
    """`check`, for a generation that goes on from the text `before`."""

    def __init__(self, check: Check, before: bytes) -> None:
        self._check = check
        self._before = before
        check.inspect(before, final=False)

    @property
    def pending_from(self) -> int:
        return max(0, self._check.pending_from - len(self._before))

    def inspect(self, text: bytes, final: bool) -> Fault | None:
        fault, shift = self._check.inspect(self._before + text, final), len(self._before)
        return fault and fault._replace(start=max(0, fault.start - shift), end=fault.end - shift)

    def rewind(self, length: int) -> None:
        self._check.rewind(len(self._before) + length)

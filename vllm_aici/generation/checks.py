"""Rules that a mask cannot state. They are checked on the text, and enforced by going back."""

from typing import NamedTuple, Protocol


class Fault(NamedTuple):
    """What is wrong with a text. Offsets count bytes."""

    start: int  # generation goes back to the token that holds this offset
    end: int  # no text may begin with `text[:end]`. Past the text's end: it may not end there
    reason: str  # shown if nothing else can be written
    # By default the failed text's probability is taken off its tokens, and the model chooses again.
    # With `avoid`, it must choose another token at `start`, for as long as there is one.
    avoid: bool = False
    ways: tuple[bytes, ...] = ()  # if given, the text at `start` keeps its byte or has one of them


class Check(Protocol):
    @property
    def pending_from(self) -> int:
        """No later fault starts before this offset, so the text before it can be streamed."""

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        """Called after each token, and with `final` before a complete text ends.

        `text` may be the generation's own buffer, which changes after the call. Reading all of it
        each time would make a long reply quadratic. It raises `RuntimeError` to give up.
        """

    def rewind(self, length: int) -> None:
        """The text was cut to `length`."""


class Resumed:
    """`check`, for a generation that goes on from the text `before`."""

    def __init__(self, check: Check, before: bytes) -> None:
        self._check = check
        self._shift = len(before)
        self._text = bytearray(before)
        check.inspect(before, final=False)

    @property
    def pending_from(self) -> int:
        return max(0, self._check.pending_from - self._shift)

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        shift = self._shift
        self._text += text[len(self._text) - shift :]
        fault = self._check.inspect(self._text, final)
        return fault and fault._replace(start=max(0, fault.start - shift), end=fault.end - shift)

    def rewind(self, length: int) -> None:
        del self._text[self._shift + length :]
        self._check.rewind(self._shift + length)

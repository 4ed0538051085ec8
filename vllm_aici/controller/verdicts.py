"""What a watch's callback is shown, and what it may answer."""

from dataclasses import dataclass
from typing import Any, Literal

from vllm_aici.generation.constraints import Constraint
from vllm_aici.generation.replies import Call, ReplyReader
from vllm_aici.generation.stops import Stop

Event = Literal["line", "thought", "call", "end"]
_CONTEXT_BYTES = 256


@dataclass(frozen=True)
class Hold:
    """Stream nothing from the offset `at` of `reply.unseen` on, until a callback returns `None`."""

    at: int = 0


@dataclass(frozen=True, kw_only=True)
class Repair:
    reason: str = "a watch"  # shown on `/v1/run`, with the text that is taken back


@dataclass(frozen=True)
class Retry(Repair):
    """Go back, and have the model write that part another way.

    `at` is the name of an argument of `reply.call`, a call, or an offset in `reply.unseen`. By
    default it is the start of the part that has just ended; at the reply's end, just that end.
    `insert` is forced there, and `constraint` then holds until it is satisfied. `temperature` lasts
    until the next callback. With none of the three the failed text is ruled out, and with `avoid`
    only its first token.
    """

    at: str | Call | int | None = None
    insert: str = ""
    constraint: Constraint | None = None
    temperature: float | None = None
    avoid: bool = False


@dataclass(frozen=True)
class Replace(Repair):
    """Put `text` in place of `reply.unseen`, or of the argument `at`, where it is any value."""

    text: Any
    at: str | None = None


@dataclass(frozen=True)
class Finish(Repair):
    """Close the thinking if it is open, and otherwise end the reply."""


class Reply:
    """What has been generated inside a `watch` so far. It is valid only during the callback."""

    def __init__(
        self, reader: ReplyReader, event: Event, held: int, call: Call | None, stop: Stop | None
    ) -> None:
        self.event = event
        self.call = call  # the one that has just ended
        #: Whether a limit or a stop has ended the text, where the model would have gone on.
        self.is_cut = stop is not None and is_cut(stop)
        self._reader = reader
        self._held = held

    @property
    def thinking(self) -> str:
        return self._reader.thinking

    @property
    def text(self) -> str:
        return self._reader.text

    @property
    def calls(self) -> list[Call]:
        return self._reader.calls

    @property
    def is_thinking(self) -> bool:
        """Whether the model has begun to think, and has written no marker that ends it."""
        end = len(self._reader.spelled)
        return any(p.kind == "thinking" and p.body_end == end for p in self._reader.parts[-1:])

    @property
    def is_calling(self) -> bool:
        """Whether a call has begun and not ended."""
        return is_calling(self._reader)

    @property
    def just_seen(self) -> str:
        """The last of the text before `unseen`, for a pattern that looks behind."""
        return as_text(self._reader.spelled[max(0, self._held - _CONTEXT_BYTES) : self._held])

    @property
    def unseen(self) -> str:
        """The text that can still be taken back, with its markers."""
        return as_text(self._reader.spelled[self._held :])

    @property
    def stranded_call(self) -> str | None:
        """The whole calls that the thinking ends in, if the model has not closed it."""
        start = self._reader.stranded_call()
        return None if start is None else as_text(self._reader.spelled[start:])

    def text_of(self, call: Call) -> str:
        """A call as the model wrote it, with its markers."""
        return as_text(self._reader.spelled[call.start : call.end])

    def offset_of(self, at: int) -> int:
        """From characters of `unseen` to bytes of the whole reply, as a `Call` counts them."""
        return self._held + len(as_spelled(self.unseen[:at]))


def is_calling(reader: ReplyReader) -> bool:
    return any(part.kind == "call" and not part.is_closed for part in reader.parts[-1:])


def is_cut(stop: Stop) -> bool:
    return stop.reason not in ("eos", "constraint", "followed_by") and type(stop.match) is not int


def as_text(data: bytes | bytearray) -> str:
    """A character may be unfinished, and has to come back from a `Replace` as it was."""
    return data.decode(errors="surrogateescape")


def as_spelled(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

"""What a controller has been told, which is all that it takes to start it again elsewhere.

A controller is a function of its replies. So a *replay* runs it from its start, gives it the same
replies, and drops what it says until the last of them. That is how a run leaves a shared worker or
outlives one, how a guest takes back a job, and how a fork is made without fork(2).

Most of a long reply is a generation that only adds tokens. There the history keeps the text in
place of the replies, and a replay takes it a few hundred tokens at a time, computing no masks.
"""

from vllm_aici.config import MIB
from vllm_aici.protocol import GuestMessage, HostMessage, Sample, Sampled, Splice
from vllm_aici.sandbox import frames

MAX_HISTORY_BYTES = 8 * MIB
# Taking this many tokens is one turn of a shared worker, so it must be short.
_MAX_RETOLD = 256


class History:
    __slots__ = ("_frames", "_last", "_text", "_text_end", "_text_start")

    def __init__(self) -> None:
        self._frames = bytearray()
        self._last: HostMessage | None = None  # the latest reply, while it may join the text
        # The frames between these two offsets are to be replaced by one with these tokens.
        self._text: list[int] = []
        self._text_start = self._text_end = 0

    def __len__(self) -> int:
        """In bytes."""
        return len(self._frames)

    def add(self, reply: HostMessage) -> bytes:
        """Record a reply, and return its frame."""
        frame = frames.encode(reply)
        self._frames += frame
        self._last = reply
        return frame

    def hear(self, said: list[GuestMessage]) -> None:
        """Take note of all that the controller said to its latest reply."""
        call, last = said[-1], self._last
        only_adds = type(call) is Sample and call.continues and len(self._text) < _MAX_RETOLD
        # A log probability belongs to one draw, and text does not show which tokens were drawn.
        if only_adds and type(last) is Sampled and not (last.steps or last.backtrack):
            self._text += last.tokens
            for message in said:
                if type(message) is Splice:
                    self._text += message.ff_tokens
            self._text_end = len(self._frames)
        else:
            self.mark()

    def mark(self) -> int:
        """The present place, for `since`. Nothing before it changes any more."""
        if self._text:
            retold = Sampled(0, self._text, self._text[-1], retold=True)
            self._frames[self._text_start : self._text_end] = frames.encode(retold)
        self._last, self._text, self._text_start = None, [], len(self._frames)
        return self._text_start

    def since(self, place: int = 0) -> bytes:
        """The frames of the replies after a `mark`, or of all."""
        self.mark()
        return bytes(self._frames[place:])

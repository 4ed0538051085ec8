"""The guest's end of its connection."""

import random
import time
from abc import ABC, abstractmethod

from msgspec.structs import replace

from vllm_aici.config import Config
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Exit, Fork, Forked, GuestMessage, HostMessage, Message, Start
from vllm_aici.sandbox import budget, frames, timing

_FLUSH_BYTES = 1 << 16
_DIVERGED = (
    "here a fork runs the controller again from its start, and it behaved differently the second "
    "time; before a fork, do not depend on clocks, object addresses or the system's randomness"
)


class StreamChannel(ABC):
    """Implements `controller.link.Channel` on a blocking byte stream."""

    def __init__(self, config: Config) -> None:
        self.alarm = budget.Alarm(config)
        self.incoming = frames.Splitter(frames.NO_LIMIT)
        self._outgoing = bytearray()
        self._forks = 0
        self._replay = frames.NO_REPLAY  # the latest
        self._history = frames.Splitter(frames.NO_LIMIT)  # what is left of it
        self._silent_since = 0.0
        self._fingerprint: int | None = None  # of all that it has said, where forks are replayed

    @abstractmethod
    def read(self) -> bytes:
        """Wait for some bytes. End the process if the host has gone."""

    @abstractmethod
    def write(self, data: bytearray) -> int:
        """Write some of the bytes, and return how many."""

    @abstractmethod
    def begin(self, start: Start) -> Start:
        """Fill in the program's source, and apply the limits."""

    def branch(self) -> None:
        """Obey a `Branch`."""
        raise AssertionError("only a jailed guest is told to fork")

    def send(self, message: GuestMessage) -> None:
        kind = type(message)
        if kind in budget.CALLS and kind not in budget.QUERIES and self.alarm.starting:
            self.alarm.starting, self.alarm.renewed = False, True
        if kind is Exit:
            self.alarm.stop()
        if self._fingerprint is not None:
            self._fingerprint = frames.fingerprint(message, self._fingerprint)
            if type(message) is Fork:
                message = replace(message, fingerprint=self._fingerprint)
        if self._history.buffer:  # the host has heard this before
            if type(message) is not Exit:
                return
            # A limit that it met on the way is a better explanation.
            message = replace(message, error=message.error or _DIVERGED)
        frame = frames.encode(message)
        try:
            frames.check_size(frame, start=4)
        except ControllerError as error:
            raise ValueError(str(error)) from None
        self._outgoing += frame
        if len(self._outgoing) > _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        self.alarm.muted = True
        while self._outgoing:
            del self._outgoing[: self.write(self._outgoing)]
        self.alarm.muted = False

    def receive(self) -> HostMessage:
        self.flush()
        self.alarm.muted = True
        try:
            message = self._next_message()
            if budget.is_progress(message):
                self.alarm.renewed = True
                self.alarm.starting = type(message) is Start
        finally:
            self.alarm.muted = False
        if isinstance(message, Forked):
            self._split_random(message.group.index(message.seq_id))
        elif isinstance(message, Start):
            message = self._open(message)
        return message

    def _open(self, start: Start) -> Start:
        seed = start.request.seed
        if self._replay.seed is not None:
            seed, self._fingerprint = self._replay.seed if seed is None else seed, 0
        random.seed(seed)  # or every run would continue the zygote's stream
        start = self.begin(start)
        self.alarm.start()
        return start

    def _next_message(self) -> HostMessage:
        if not self._history.buffer:
            if not isinstance(frame := self._next_frame(), frames.Replay):
                return frame
            self._replay, self._silent_since = frame, time.monotonic()
            self._history.buffer += frame.history
        elif time.monotonic() > self._silent_since + timing.MAX_SILENCE_S:
            self.say_now(frames.Replaying())
            self._next_frame()
            self._silent_since = time.monotonic()
        message = frames.decode_reply(self._history.take() or b"")
        if not self._history.buffer and self._replay.fingerprint not in (None, self._fingerprint):
            self.say_now(Exit(_DIVERGED))
            self.read()  # the host now ends this process
        return message

    def _next_frame(self) -> HostMessage | frames.Replay:
        while isinstance(frame := frames.decode_host(self.incoming.wait(self.read)), frames.Branch):
            self.branch()
        return frame

    def say_now(self, message: Message) -> None:
        """Write a message of the sandbox's own, which no replay mutes."""
        frame = bytearray(frames.encode(message))
        while frame:
            del frame[: self.write(frame)]

    def _split_random(self, branch: int) -> None:
        # Not by sequence id, which depends on the order in which forks happen to fork.
        self._forks += 1
        if branch:
            random.seed(f"{random.getrandbits(128)}/{self._forks}/{branch}")

"""Forks without fork(2): a new guest runs the program again, and is given the same replies."""

import secrets
from typing import Protocol

from vllm_aici.config import MIB
from vllm_aici.protocol import Exit, Forked, GuestMessage, HostMessage, Start
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.base import Guest
from vllm_aici.sandbox.frames import fingerprint

_MAX_HISTORY_BYTES = 8 * MIB
_TOO_LONG = f"cannot fork by replay after {_MAX_HISTORY_BYTES // MIB} MiB of replies"


class Source(Protocol):
    """A pool whose guests need not be able to fork."""

    layers: list[str]
    modules: list[str]

    def spawn(self, start: Start, preamble: bytes = b"") -> Guest:
        """`preamble` is a frame to send before `start`."""

    def poll(self, timeout_s: float) -> list[tuple[Guest, GuestMessage]]: ...

    def close(self) -> None: ...


class ReplayPool:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.layers = source.layers
        self.modules = source.modules
        self.guests: dict[Guest, RecordedGuest] = {}
        self.failed: list[RecordedGuest] = []

    def spawn(self, start: Start) -> Guest:
        # The program's `random` must repeat too, so the host chooses its seed.
        guest = RecordedGuest(self, start, secrets.randbits(63))
        guest.launch()
        return guest

    def resume(self, start: Start, replies: list[HostMessage]) -> Guest:
        """Start a built-in controller that has already had these replies elsewhere."""
        guest = RecordedGuest(self, start, secrets.randbits(63))
        guest.fingerprint = None
        for reply in replies:
            guest.send(reply)
        guest.launch()
        return guest

    def poll(self, timeout_s: float) -> list[tuple[Guest, GuestMessage]]:
        events: list[tuple[Guest, GuestMessage]] = []
        while self.failed:
            events.append((self.failed.pop(), Exit(_TOO_LONG, killed=True)))
        for inner, message in self.source.poll(0 if events else timeout_s):
            if (guest := self.guests.get(inner)) is None:  # a shared worker
                events.append((inner, message))
                continue
            if guest.fingerprint is not None:
                guest.fingerprint = fingerprint(message, guest.fingerprint)
            events.append((guest, message))
            if isinstance(message, Exit):
                del self.guests[inner]
        return events

    def close(self) -> None:
        self.source.close()


class RecordedGuest:
    def __init__(self, pool: ReplayPool, start: Start, seed: int) -> None:
        self.fingerprint: int | None = 0
        self._pool = pool
        self._start = start
        self._seed = seed
        self._history: bytearray | None = bytearray()  # `None` once it is too long to keep
        self._replies = 0
        self._inner: Guest | None = None

    def launch(self) -> None:
        if self._history is None:
            self._pool.failed.append(self)
            return
        replay = frames.Replay(bytes(self._history), self._replies, self.fingerprint, self._seed)
        self._inner = self._pool.source.spawn(self._start, frames.encode(replay))
        self._pool.guests[self._inner] = self

    def send(self, message: HostMessage) -> None:
        self._record(message)
        if self._inner:
            self._inner.send(message)

    def fork(self, replies: list[Forked]) -> list[Guest]:
        children: list[Guest] = []
        for reply in replies[1:]:
            child = RecordedGuest(self._pool, self._start, self._seed)
            child._history = None if self._history is None else self._history.copy()
            child._replies, child.fingerprint = self._replies, self.fingerprint
            child._record(reply)
            child.launch()
            children.append(child)
        self.send(replies[0])
        return children

    def kill(self) -> None:
        if self in self._pool.failed:
            self._pool.failed.remove(self)
        if self._inner:
            self._pool.guests.pop(self._inner, None)
            self._inner.kill()

    def _record(self, message: HostMessage) -> None:
        if self._history is not None:
            self._history += frames.encode(message)
            self._replies += 1
            if len(self._history) > _MAX_HISTORY_BYTES:
                self._history = None

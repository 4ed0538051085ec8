"""Forks without fork(2): each is a new guest that replays its parent's history."""

import secrets
from typing import Protocol

from msgspec.structs import replace

from vllm_aici.config import MIB
from vllm_aici.protocol import Exit, Fork, Forked, HostMessage, Start
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.base import Events, Guest, Pool, Stillborn
from vllm_aici.sandbox.frames import NO_REPLAY, Replay
from vllm_aici.sandbox.host.history import MAX_HISTORY_BYTES

_TOO_LONG = f"cannot fork by replay after {MAX_HISTORY_BYTES // MIB} MiB of replies"


class Source(Pool, Protocol):
    """A pool whose guests need not be able to fork."""

    def spawn(self, start: Start, replay: Replay = NO_REPLAY) -> Guest: ...


class ReplayPool:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.layers = source.layers
        self.modules = source.modules
        self.guests: dict[Guest, RecordedGuest] = {}
        self.stillborn: dict[Guest, Exit] = {}

    def spawn(self, start: Start, replay: Replay = NO_REPLAY) -> Guest:
        # The program's `random` must repeat too, so the host chooses its seed.
        return RecordedGuest(self, start, replace(replay, seed=secrets.randbits(63)))

    def poll(self, timeout_s: float) -> Events:
        events: Events = [*self.stillborn.items()]
        self.stillborn.clear()
        for inner, message in self.source.poll(0 if events else timeout_s):
            guest = self.guests.get(inner)  # none for a shared worker
            events.append((guest or inner, message))
            if guest and type(message) is Fork:
                guest.fingerprint = message.fingerprint
            elif guest and type(message) is Exit:
                del self.guests[inner]
        return events

    def close(self) -> None:
        self.source.close()


class RecordedGuest:
    """Its history keeps every reply as it was, so that a fork says just what its parent said."""

    def __init__(self, pool: ReplayPool, start: Start, replay: Replay) -> None:
        self.fingerprint = 0  # as of its latest `Fork`
        self._pool = pool
        self._start = start
        self._seed = replay.seed
        self._history = bytearray(replay.history)
        self._inner = pool.source.spawn(start, replay)
        pool.guests[self._inner] = self

    def send(self, message: HostMessage | Replay) -> None:
        if len(self._history) <= MAX_HISTORY_BYTES:
            self._history += message.history if type(message) is Replay else frames.encode(message)
        self._inner.send(message)

    def fork(self, replies: list[Forked]) -> list[Guest]:
        history = bytes(self._history)
        self.send(replies[0])
        return [self._copy(history + frames.encode(reply)) for reply in replies[1:]]

    def kill(self) -> None:
        self._pool.guests.pop(self._inner, None)
        self._inner.kill()

    def _copy(self, history: bytes) -> Guest:
        if len(history) > MAX_HISTORY_BYTES:
            return Stillborn(self._pool.stillborn, Exit(_TOO_LONG, killed=True))
        return RecordedGuest(self._pool, self._start, Replay(history, self._seed, self.fingerprint))

"""A pool for testing one's own controllers on any system. It is not a jail.

Each sequence is an ordinary subprocess on pipes, with no memory limit. Forks are replayed.
"""

import os
import queue
import subprocess
import threading
import time
from contextlib import suppress

from vllm_aici.config import Config
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Exit, Forked, HostMessage, Start
from vllm_aici.sandbox import budget, frames, launch, timing
from vllm_aici.sandbox.base import Events, Guest
from vllm_aici.sandbox.frames import NO_REPLAY, Replay
from vllm_aici.sandbox.handshake import Setup
from vllm_aici.vocabulary import TokenizerSpec


class PortablePool:
    """A `replay.Source`."""

    def __init__(self, spec: TokenizerSpec, config: Config) -> None:
        self.layers: list[str] = []
        self.modules = list(config.allowed_imports)  # nothing stops any other either
        self.config = config
        self.guests: set[PipedGuest] = set()
        self.arrivals: queue.SimpleQueue[tuple[PipedGuest, frames.GuestFrame]] = queue.SimpleQueue()
        self._setup = frames.encode(Setup(spec, config))

    def spawn(self, start: Start, replay: Replay = NO_REPLAY) -> Guest:
        guest = PipedGuest(self, self._setup + frames.encode(replay.after(start)))
        self.guests.add(guest)
        return guest

    def poll(self, timeout_s: float) -> Events:
        if self.arrivals.empty():
            now = time.monotonic()
            for late in [guest for guest in self.guests if guest.deadline < now]:
                self.arrivals.put((late, Exit(budget.stall_error(self.config), killed=True)))
        events: Events = []
        with suppress(queue.Empty):
            for _ in range(1 + self.arrivals.qsize()):
                guest, message = self.arrivals.get(timeout=max(timeout_s, 0))
                timeout_s = 0
                if isinstance(message, frames.Replaying):
                    guest.send(NO_REPLAY)
                elif guest in self.guests:
                    events.append((guest, message))
                    if type(message) in budget.CALLS:
                        guest.deadline = float("inf")
                    elif isinstance(message, Exit):
                        guest.kill()
        return events

    def close(self) -> None:
        for guest in list(self.guests):
            guest.kill()


class PipedGuest:
    def __init__(self, pool: PortablePool, opening: bytes) -> None:
        self.deadline = time.monotonic() + timing.BIRTH_S + budget.stall_s(pool.config)
        self._pool = pool
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(opening)
        self._process = subprocess.Popen(
            launch.command("vllm_aici.sandbox.child.portable", "main", isolated=False),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONHASHSEED": "0"},  # a replay must iterate over sets alike
        )
        # Windows cannot wait on several pipes at once.
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: HostMessage | Replay) -> None:
        self.deadline = time.monotonic() + budget.stall_s(self._pool.config)
        self._outbox.put(frames.encode(message))

    def fork(self, replies: list[Forked]) -> list[Guest]:
        raise AssertionError("a ReplayPool makes the forks")

    def kill(self) -> None:
        self._pool.guests.discard(self)
        self._outbox.put(b"")
        self._process.kill()
        self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while data := self._outbox.get():
                pipe.write(data)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        splitter = frames.Splitter()
        try:
            with self._process.stdout as pipe:
                while data := os.read(pipe.fileno(), frames.READ_BYTES):
                    splitter.buffer += data
                    while (body := splitter.take()) is not None:
                        self._pool.arrivals.put((self, frames.decode_guest(body)))
            cause = f"the controller's process {launch.describe_death(self._process.wait())}"
        except ControllerError as error:
            cause = str(error)
        self._pool.arrivals.put((self, Exit(cause, killed=True)))

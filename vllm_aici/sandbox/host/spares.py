"""Sandboxes that are jailed in advance, so that a run does not wait for the zygote.

The zygote forks one at a time, which a burst of runs would queue for. A few spares are replaced
as soon as they are taken. The others are replaced when their runs have ended, so that forking
does not compete with the burst that emptied the stock.
"""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from vllm_aici.config import Config
from vllm_aici.sandbox.host.process import Process

_PER_TOP_UP = 8


class Spares:
    def __init__(
        self, config: Config, order: Callable[[], Process], stop: Callable[[Process], None]
    ) -> None:
        self._size = min(config.spare_sandboxes, config.max_sequences or config.spare_sandboxes)
        self._floor = min(self._size, max(2, len(os.sched_getaffinity(0))))
        self._order = order
        self._stop = stop
        self._stock: deque[Process] = deque()
        self._lock = threading.Lock()

    @property
    def full(self) -> bool:
        return len(self._stock) >= self._size and all(p.pid for p in self._stock.copy())

    def take(self) -> Process:
        """The oldest spare that is alive, or else a process that is yet to be born."""
        while self._stock:
            process = self._stock.popleft()
            if not process.stopped and _is_quiet(process.channel):
                return process
            self._discard(process)
        return self._order()

    def restock(self) -> None:
        self._fill(self._floor)

    def top_up(self, in_use: int) -> None:
        """Call it regularly, on any thread."""
        wanted = max(self._floor, self._size - in_use)
        self._fill(min(wanted, len(self._stock) + _PER_TOP_UP))

    def close(self) -> None:
        with self._lock:
            self._size = 0
        while self._stock:
            self._discard(self._stock.pop())

    def _fill(self, count: int) -> None:
        with self._lock, suppress(OSError):  # out of descriptors
            while len(self._stock) < min(count, self._size):
                self._stock.append(self._order())

    def _discard(self, process: Process) -> None:
        self._stop(process)
        process.channel.close()


def _is_quiet(channel: socket.socket) -> bool:
    """Whether the guest has neither written nor hung up."""
    try:
        channel.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

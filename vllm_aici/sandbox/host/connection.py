"""The host's end of one guest's socket. Nothing here blocks."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from vllm_aici.protocol import Exit
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.timing import BYTE_COST_S, MESSAGE_COST_S

_MESSAGES_PER_POLL = 32
# Decoding a larger frame is timed. Any other is only charged the estimates.
_TIMED_BYTES = 1 << 16


class Connection:
    __slots__ = ("_outbox", "_socket", "at_end", "backlog", "cost_s", "decode", "fd", "splitter")

    def __init__(self, channel: socket.socket) -> None:
        self.fd = channel.fileno()
        self.at_end = False
        self.backlog = False  # whole frames may be left from the last read
        self.cost_s = 0.0  # the host's time that its messages have taken
        self.decode: Callable[[bytearray], Any] = frames.decode_guest
        self._socket = channel
        self.splitter = frames.Splitter()
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()

    def read(self, scratch: memoryview, messages: list[frames.GuestFrame]) -> None:
        """Append a bounded number of messages. Raise `ControllerError` at a bad frame."""
        splitter = self.splitter
        if not self.backlog:
            try:
                size = self._socket.recv_into(scratch)
            except BlockingIOError:
                return
            except OSError:
                size = 0
            self.at_end = not size
            splitter.buffer += scratch[:size]
        while splitter.buffer and (body := splitter.take()) is not None:
            self.cost_s += MESSAGE_COST_S + BYTE_COST_S * len(body)
            if len(body) < _TIMED_BYTES:
                messages.append(self.decode(body))
            else:
                before = time.thread_time()
                messages.append(self.decode(body))
                self.cost_s += time.thread_time() - before
            if len(messages) == _MESSAGES_PER_POLL or type(messages[-1]) is Exit:
                self.backlog = True
                return
        self.backlog = False

    def write(self, frame: bytes, fds: Sequence[int] = ()) -> bool:
        """Send or queue a frame, taking over `fds`. Return whether nothing is left queued."""
        sent = 0
        if not fds and not self._outbox:
            try:
                sent = self._socket.send(frame)
            except OSError:
                sent = 0
            if sent == len(frame):
                return True
        self._outbox.append((memoryview(frame)[sent:], fds))
        return self.flush()

    def flush(self) -> bool:
        """Send what fits. Return whether nothing is left queued."""
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                sent = (
                    socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
                )
            except BlockingIOError:
                return False
            except OSError:  # a guest that misses a message cannot go on
                self.drain()
                self._discard()
                break
            _close_all(fds)
            if sent < len(data):
                self._outbox[0] = data[sent:], ()
                return False
            self._outbox.popleft()
        return True

    def drain(self) -> None:
        """Accept nothing new, so that reading ends after what has already arrived."""
        self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._discard()
        self._socket.close()

    def _discard(self) -> None:
        while self._outbox:
            _close_all(self._outbox.pop()[1])


def _close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)

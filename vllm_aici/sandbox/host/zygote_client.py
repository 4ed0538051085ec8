"""The host's hold on its zygote: starting it, asking it for guests, and replacing it."""

import logging
import os
import socket
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec

from vllm_aici.config import Config
from vllm_aici.sandbox import launch
from vllm_aici.sandbox.handshake import Ready, Setup
from vllm_aici.sandbox.linux import syscalls
from vllm_aici.sandbox.timing import ZYGOTE_RESTART_S, ZYGOTE_START_S
from vllm_aici.vocabulary import TokenizerSpec

logger = logging.getLogger(__name__)

_MAX_READY_BYTES = 1 << 16


class ZygoteClient:
    def __init__(self, spec: TokenizerSpec, config: Config) -> None:
        # Guests can read the zygote's memory, so it gets only the options that it needs.
        config = msgspec.structs.replace(config, admin_key="", store="", controllers="")
        setup = msgspec.msgpack.encode(Setup(spec, config))
        self._setup_fd = syscalls.memory_file(b"aici-setup", setup)
        # We keep both ends, so that requests to a dead zygote wait there for the next one.
        self._control, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests: deque[list[socket.socket]] = deque()
        self._lock = threading.Lock()
        self._start()
        try:
            self.ready = self._wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._control.setblocking(False)

    def request(self, sockets: list[socket.socket]) -> None:
        """Ask for a guest that takes over these sockets."""
        self._requests.append(sockets)
        self._flush()

    def tend(self) -> None:
        """Replace a dead zygote, and send the requests that did not fit. Call it regularly."""
        self._flush()
        with suppress(BlockingIOError):
            if error := self._receive().error:
                logger.error("The new sandbox zygote failed: %s", error)
        status = self.process.poll()
        if status is not None and time.monotonic() > self._started + ZYGOTE_RESTART_S:
            logger.warning(
                "The sandbox zygote %s. Starting another.", launch.describe_death(status)
            )
            with suppress(OSError):  # out of processes or descriptors; try again later
                self._start()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for sockets in [[self._control, self._far_end], *self._requests]:
            for end in sockets:
                end.close()
        os.close(self._setup_fd)

    def _start(self) -> None:
        self._started = time.monotonic()
        self.process = subprocess.Popen(
            launch.command("vllm_aici.sandbox.child.zygote", "main"),
            stdin=self._setup_fd,
            stdout=self._far_end.fileno(),
            env=launch.bare_environment(),
            start_new_session=True,  # Ctrl-C is for the server, which then ends us in order
        )

    def _receive(self) -> Ready:
        return msgspec.msgpack.decode(self._control.recv(_MAX_READY_BYTES), type=Ready)

    def _wait_until_ready(self) -> Ready:
        self._control.settimeout(0.1)
        while time.monotonic() < self._started + ZYGOTE_START_S:
            status = self.process.poll()
            with suppress(TimeoutError):
                ready = self._receive()
                if ready.error:
                    raise RuntimeError(ready.error)
                return ready
            if status is not None:
                raise RuntimeError(f"the sandbox zygote {launch.describe_death(status)}")
        raise RuntimeError(f"the sandbox zygote did not start within {ZYGOTE_START_S} s")

    def _flush(self) -> None:
        with self._lock, suppress(OSError):  # the socket is full
            while self._requests:
                socket.send_fds(self._control, [b"\0"], [end.fileno() for end in self._requests[0]])
                for end in self._requests.popleft():
                    end.close()

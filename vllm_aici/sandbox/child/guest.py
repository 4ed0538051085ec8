"""A jailed guest's life, from the zygote's fork to its exit."""

import fcntl
import os
import signal
import socket
from array import array
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from vllm_aici.config import MIB, Config
from vllm_aici.protocol import Start
from vllm_aici.sandbox import frames, turns
from vllm_aici.sandbox.child.channel import StreamChannel
from vllm_aici.sandbox.handshake import HELLO
from vllm_aici.sandbox.linux import jail, seccomp, syscalls
from vllm_aici.sandbox.linux.seccomp import LIFELINE_FD

_ROOM_FOR_FDS = socket.CMSG_SPACE(8)


def enter_jail(
    config: Config, layers: Collection[str], sizes: dict[str, int], fd: int, hello_fd: int
) -> "SocketChannel":
    """Turn a fresh copy of the zygote, whose memory has these sizes, into a run's first guest."""
    os.dup2(hello_fd, LIFELINE_FD)
    lifeline = _wrap(LIFELINE_FD, socket.SOCK_SEQPACKET)
    try:
        os.setpgid(0, 0)
        jail.keep_only(fd, LIFELINE_FD)
        _tie_to_host()
        jail.yield_to_engine()
        channel = SocketChannel(config, sizes, fd)
        jail.drop_privileges(layers)
        listeners = [seccomp.listen_for_forks()] if jail.FORK_GRANTS in layers else []
        socket.send_fds(lifeline, [HELLO], listeners)
    except OSError as error:
        lifeline.send(str(error).encode())
        raise
    lifeline.detach()
    for listener in listeners:
        os.close(listener)
    if jail.SECCOMP in layers:
        seccomp.restrict(may_fork=bool(listeners))
    return channel


def _tie_to_host() -> None:
    """Have the kernel kill this process group when the host's end of the lifeline closes.

    That holds however the host ends. Guests can neither leave the group nor close their end.
    """
    fcntl.fcntl(LIFELINE_FD, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(LIFELINE_FD, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(LIFELINE_FD, fcntl.F_SETFL, os.O_ASYNC)


def _wrap(fd: int, kind: int) -> socket.socket:
    return socket.socket(socket.AF_UNIX, kind, 0, fd)


class SocketChannel(StreamChannel):
    def __init__(self, config: Config, sizes: dict[str, int], fd: int) -> None:
        super().__init__(config)
        self._allowance = config.memory_mb * MIB
        self._socket = _wrap(fd, socket.SOCK_STREAM)
        self._fds = array("i")  # those that came with the frame being read
        self._sizes = sizes

    def read(self, wait: bool = True) -> bytes:
        flags = 0 if wait else socket.MSG_DONTWAIT
        try:
            data, ancillary, _, _ = self._socket.recvmsg(frames.READ_BYTES, _ROOM_FOR_FDS, flags)
        except BlockingIOError:
            return b""
        if not data:
            os._exit(0)
        for _, _, fds in ancillary:
            self._fds.frombytes(fds)
        return data

    def write(self, data: bytearray) -> int:
        return os.write(self._socket.fileno(), data)

    def take_fd(self) -> int:
        """The oldest descriptor that came with what has been read."""
        return self._fds.pop(0)

    def is_to_share(self) -> bool:
        """Wait to hear whether this process is to be a shared worker, or else one run's guest."""
        received = self.read()
        self.incoming.buffer += received.removeprefix(turns.SHARE)
        if is_worker := received.startswith(turns.SHARE):
            jail.limit_memory(self._sizes, turns.MEMORY_SHARES * self._allowance)
        return is_worker

    def begin(self, start: Start) -> Start:
        program = start.program
        if program.path:
            fd = self.take_fd()
            size = os.lseek(fd, 0, os.SEEK_END)
            os.lseek(fd, 0, os.SEEK_SET)
            program = replace(program, source=os.read(fd, size), path="")
            os.close(fd)
        jail.limit_memory(self._sizes, len(program.source) + self._allowance)
        if program.language == "python":  # the other runtimes notice for themselves
            self.alarm.has_room = jail.has_room
        return replace(start, program=program)

    def branch(self) -> None:
        self.alarm.stop()  # a signal would interrupt the wait for the grant
        with suppress(OSError):  # the host sees the copy's sockets close
            self.fork()
        self.alarm.start()

    def fork(self) -> bool:
        """Make the copy that a `Branch` asks for, or raise `OSError`. It returns true in that."""
        fds, self._fds = self._fds, array("i")
        try:
            if len(fds) != 2:
                raise OSError("the copy's sockets did not arrive")
            if is_copy := syscalls.fork_sibling():
                self._become_copy(fds.pop(0), fds[0])
            return is_copy
        finally:
            for fd in fds:
                os.close(fd)

    def _become_copy(self, fd: int, hello_fd: int) -> None:
        self._socket.close()
        self._socket = _wrap(fd, socket.SOCK_STREAM)
        self.incoming.buffer.clear()
        try:
            os.write(hello_fd, HELLO)
        except OSError:  # no limit would apply to a copy that the host does not know
            os._exit(1)

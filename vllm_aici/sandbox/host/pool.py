"""The pool of jailed guests, as the engine's thread sees it.

`poll` and `send` are on the critical path of every step. They touch only the guests that have
something to say, and leave all that concerns processes to the monitor's thread.
"""

import os
import resource
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from vllm_aici.config import MIB, Config
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Exit, Forked, HostMessage, Resumed, Start
from vllm_aici.sandbox import frames, timing, turns
from vllm_aici.sandbox.base import Events, Guest, Stillborn
from vllm_aici.sandbox.budget import CALLS, QUERIES, is_progress
from vllm_aici.sandbox.frames import NO_REPLAY, Replay
from vllm_aici.sandbox.host.connection import Connection
from vllm_aici.sandbox.host.monitor import Monitor
from vllm_aici.sandbox.host.process import Group, Process
from vllm_aici.sandbox.host.spares import Spares
from vllm_aici.sandbox.host.zygote_client import ZygoteClient
from vllm_aici.vocabulary import TokenizerSpec

_READ_BYTES = 1 << 18
_FD_SETSIZE = 1024
_OUT_OF_TURN = Exit("the controller made a call before reading the last reply", killed=True)
_BRANCH = frames.encode(frames.Branch())
_GO_ON = frames.encode(NO_REPLAY)
_SHORTEST_REPLY = len(frames.encode(Resumed()))


class JailedGuest:
    """`JailedPool._employ` gives it its process."""

    __slots__ = ("_pool", "connection", "ended", "extensions", "opening", "process", "reaped")
    process: Process
    connection: Connection

    def __init__(self, pool: "JailedPool") -> None:
        self.ended = False
        self.reaped = False
        # How often a replay may yet ask for more time: about once for each of its replies.
        self.extensions = 0
        # Kept until it has said something, since a spare can be taken as it dies.
        self.opening: tuple[Start, Replay] | None = None
        self._pool = pool

    def send(self, message: HostMessage | Replay) -> None:
        process = self.process
        if is_progress(message):
            process.starting = False
            process.renewals += 1
            self.connection.cost_s = 0.0
        if type(message) is Replay:
            self.extensions = len(message.history) // _SHORTEST_REPLY
        frame = frames.encode(message)
        self.connection.cost_s += timing.BYTE_COST_S * len(frame)
        self.write(frame)
        process.waiting = False

    def write(self, frame: bytes, fds: Sequence[int] = ()) -> None:
        if self.ended:
            for fd in fds:
                os.close(fd)
            return
        unsent = not self.connection.write(frame, fds)
        if unsent != self.process.unsent:
            self.process.unsent = unsent
            self._pool.listen(self)

    def fork(self, replies: list[Forked]) -> list[Guest]:
        # The copies make copies too, so that each round doubles them.
        guests: list[Guest] = [self]
        while missing := len(replies) - len(guests):
            makers = [guest for guest in guests if isinstance(guest, JailedGuest)]
            guests += map(self._pool.branch, makers[:missing])
        for guest, reply in zip(guests, replies, strict=True):
            guest.send(reply)
        return guests[1:]

    def kill(self) -> None:
        self._pool.release(self)


class JailedPool:
    def __init__(self, spec: TokenizerSpec, config: Config, wake: Callable[[], None]) -> None:
        _raise_descriptor_limit()
        self.zygote = ZygoteClient(spec, config)
        self.layers = self.zygote.ready.layers
        self.modules = self.zygote.ready.modules
        self._stillborn: dict[Guest, Exit] = {}
        self._wake = wake
        self._memory_bytes = config.memory_mb * MIB
        self._guests: dict[Process, JailedGuest] = {}
        self._listening: dict[int, JailedGuest] = {}
        self._backlog: set[JailedGuest] = set()
        self._resting: dict[JailedGuest, float] = {}  # until when
        self._gone: deque[Process] = deque()
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._epoll = select.epoll()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll.register(self._bell, select.EPOLLIN)
        self._monitor = Monitor(self.zygote, config, self._report)
        self.spares = Spares(config, self._order_process, self._monitor.stop)
        self._monitor.start(on_tick=self._top_up)

    def spawn(self, start: Start, replay: Replay = NO_REPLAY) -> Guest:
        guest = JailedGuest(self)
        try:
            self._open(guest, start, replay, self.spares.take)
        except OSError as error:
            return self._fail(error.strerror)
        guest.opening = start, replay
        self.spares.restock()
        return guest

    def start_worker(self, mark_fd: int) -> JailedGuest:
        """A shared worker, whose messages are `Turns`. Unless this raises, it takes `mark_fd`."""
        process = self.spares.take()
        process.shared = process.waiting = True
        process.starting = False
        process.source_bytes = (turns.MEMORY_SHARES - 1) * self._memory_bytes
        guest = self._employ(JailedGuest(self), process)
        guest.write(turns.SHARE, [mark_fd])
        return guest

    def poll(self, timeout_s: float) -> Events:
        events: Events = [*self._stillborn.items()]
        self._stillborn.clear()
        deadline = time.monotonic() + timeout_s
        while True:
            if self._resting:
                timeout_s = min(timeout_s, self._end_rests())
            backlog, self._backlog = self._backlog, set()
            for fd, flags in self._wait(0 if events or backlog else timeout_s):
                if ready := self._listening.get(fd):
                    if flags & select.EPOLLOUT and ready.connection.flush():
                        ready.process.unsent = False
                        self.listen(ready)
                    if ready not in backlog:
                        self._read(ready, events)
                elif fd == self._bell:
                    self._collect_gone()
            for ready in backlog:
                self._read(ready, events)
            timeout_s = deadline - time.monotonic()
            if events or timeout_s <= 0:
                return events

    def close(self) -> None:
        if self._epoll.closed:
            return
        for guest in list(self._guests.values()):
            self.release(guest)
        self.spares.close()
        self._monitor.close()
        self._epoll.close()
        os.close(self._bell)

    # The next three are for guests.

    def listen(self, guest: JailedGuest) -> None:
        if guest in self._resting:
            return
        fd = guest.connection.fd
        flags = select.EPOLLIN | (select.EPOLLOUT if guest.process.unsent else 0)
        (self._epoll.modify if fd in self._listening else self._epoll.register)(fd, flags)
        self._listening[fd] = guest

    def branch(self, parent: JailedGuest) -> Guest:
        if parent.ended:
            return self._fail("its parent has ended")
        try:
            process, far_ends = self._expect(parent.process)
        except OSError as error:
            return self._fail(error.strerror)
        child = self._employ(JailedGuest(self), process)
        parent.write(_BRANCH, [end.detach() for end in far_ends])
        return child

    def release(self, guest: JailedGuest) -> None:
        if not guest.ended:
            guest.ended = True
            guest.process.in_use = False
            self._ignore(guest)
            self._resting.pop(guest, None)
            del self._guests[guest.process]
            self._monitor.stop(guest.process)
            guest.connection.close()

    def _ignore(self, guest: JailedGuest) -> None:
        self._backlog.discard(guest)
        if self._listening.pop(guest.connection.fd, None):
            self._epoll.unregister(guest.connection.fd)

    def _wait(self, timeout_s: float) -> list[tuple[int, int]]:
        most = len(self._listening) + 1
        # epoll rounds a timeout up to whole milliseconds, and select does not.
        if 0 < timeout_s < 0.005 and self._epoll.fileno() < _FD_SETSIZE:
            select.select([self._epoll], [], [], timeout_s)
            timeout_s = 0
        return self._epoll.poll(max(timeout_s, 0), most)

    def _read(self, guest: JailedGuest, events: Events) -> None:
        connection, process = guest.connection, guest.process
        messages: list[frames.GuestFrame] = []
        try:
            connection.read(self._scratch, messages)
        except ControllerError as error:
            messages.append(Exit(str(error), killed=True))
        if messages:
            guest.opening = None
        if connection.at_end and guest.reaped:
            if process.is_blameless and process.wall_s < timing.BIRTH_S and self._reopen(guest):
                return
            messages.append(Exit(process.cause, killed=True, server_fault=process.is_blameless))
        for message in messages:
            if isinstance(message, frames.Replaying):
                if guest.extensions:
                    guest.extensions -= 1
                    process.starting = False
                    process.renewals += 1
                    guest.write(_GO_ON)
                    continue
                message = _OUT_OF_TURN
            kind = type(message)
            if kind in CALLS:
                if process.waiting or process.unsent:  # its replies would pile up here
                    message, kind = _OUT_OF_TURN, Exit
                process.waiting = True
                if kind not in QUERIES:
                    process.starting = False
            events.append((guest, message))
            if kind is Exit:
                self.release(guest)
                return
        if connection.at_end:  # the monitor will say why
            self._ignore(guest)
            self._monitor.await_end(process)
        elif connection.cost_s > timing.READING_ALLOWANCE_S and not process.shared:
            self._ignore(guest)
            # The more of them there are, the longer, so that their cost does not add up.
            rest_s = timing.REST_PER_COST * connection.cost_s * (1 + len(self._resting))
            self._resting[guest] = time.monotonic() + rest_s
            connection.cost_s = 0.0
        elif connection.backlog:
            self._backlog.add(guest)

    def _end_rests(self) -> float:
        """Listen again to guests that have rested, and return the time until the next has."""
        now = time.monotonic()
        for guest in [guest for guest, until in self._resting.items() if until <= now]:
            del self._resting[guest]
            self.listen(guest)
            if guest.connection.backlog:
                self._backlog.add(guest)
        return min(self._resting.values(), default=float("inf")) - now

    def _report(self, process: Process) -> None:
        """Called on the monitor's thread."""
        self._gone.append(process)
        os.eventfd_write(self._bell, 1)
        if process.in_use:
            self._wake()

    def _top_up(self) -> None:
        """Called on the monitor's thread."""
        self.spares.top_up(sum(not process.shared for process in self._guests.copy()))

    def _collect_gone(self) -> None:
        os.eventfd_read(self._bell)
        while self._gone:
            guest = self._guests.get(self._gone.popleft())
            if guest:
                # Its last logs come before its `Exit`.
                guest.reaped = True
                guest.connection.drain()
                self.listen(guest)

    def _fail(self, cause: str | None) -> Guest:
        error = f"the sandbox could not be started: {cause}"
        return Stillborn(self._stillborn, Exit(error, killed=True, server_fault=True))

    def _open(
        self, guest: JailedGuest, start: Start, replay: Replay, take: Callable[[], Process]
    ) -> None:
        """Start the run in the process that `take` gives, or raise `OSError`."""
        fds = []
        with ExitStack() as undo:
            if path := start.program.path:
                fds.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                undo.callback(os.close, fds[0])
                start = replace(start, program=replace(start.program, path="attached"))
            size = os.fstat(fds[0]).st_size if fds else len(start.program.source)
            self._employ(guest, take()).process.source_bytes = size
            undo.pop_all()
        guest.extensions = len(replay.history) // _SHORTEST_REPLY
        guest.write(frames.encode(replay.after(start)), fds)

    def _reopen(self, guest: JailedGuest) -> bool:
        """Give one more process to a guest that lost its first before it said anything."""
        opening, guest.opening = guest.opening, None
        if opening:
            self.release(guest)
            with suppress(OSError):
                self._open(guest, *opening, self._order_process)  # other spares may be dying too
        return bool(opening) and not guest.ended

    def _employ(self, guest: JailedGuest, process: Process) -> JailedGuest:
        guest.process, guest.connection = process, Connection(process.channel)
        guest.ended = guest.reaped = False
        process.in_use, process.inbox = True, guest.connection.splitter.buffer
        self._guests[process] = guest
        if process.shared:
            guest.connection.decode = turns.decode_turns
        self.listen(guest)
        return guest

    def _order_process(self) -> Process:
        """Called on either thread."""
        process, far_ends = self._expect(None)
        self.zygote.request(far_ends)
        return process

    def _expect(self, parent: Process | None) -> tuple[Process, list[socket.socket]]:
        """A process that is yet to be born, and the sockets that it will need."""
        with ExitStack() as undo:
            channel, far_channel = map(undo.enter_context, socket.socketpair())
            hello, far_hello = socket.socketpair(type=socket.SOCK_SEQPACKET)
            undo.pop_all()
        channel.setblocking(False)
        hello.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        process = Process(channel, hello, parent.group if parent else Group(), parent)
        if parent:
            process.starting = False
            process.shared = process.waiting = parent.shared
            process.source_bytes = parent.source_bytes
        self._monitor.adopt(process)
        return process, [far_channel, far_hello]


def _raise_descriptor_limit() -> None:
    """A run takes three descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))

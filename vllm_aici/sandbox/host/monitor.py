"""The thread that owns the guests' processes. It works whether or not the engine polls.

It learns each pid, answers forks, enforces the watchdog's verdicts, and reaps. Guests are our
children and only this thread reaps them, so a pid that it holds cannot have been recycled.
"""

import logging
import os
import select
import signal
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from vllm_aici.config import Config, flag
from vllm_aici.sandbox import budget, launch, timing
from vllm_aici.sandbox.handshake import HELLO, OUT_OF_MEMORY
from vllm_aici.sandbox.host.process import Group, Process
from vllm_aici.sandbox.host.watchdog import Watchdog
from vllm_aici.sandbox.host.zygote_client import ZygoteClient
from vllm_aici.sandbox.linux import jail, seccomp, syscalls

logger = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
_ROOM_FOR_ANCILLARY = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4)
_NOT_STARTED = "the sandbox could not be started; the server may be out of processes or memory"


class Monitor:
    def __init__(
        self, zygote: ZygoteClient, config: Config, report: Callable[[Process], None]
    ) -> None:
        """`report` is called on the thread, once for each process that is gone."""
        self._zygote = zygote
        self._config = config
        self._report = report
        self._watchdog = Watchdog(config, zygote.ready.memory)
        self._groups: set[Group] = set()
        self._by_pid: dict[int, Process] = {}
        self._listeners: set[int] = set()
        self._dying: dict[Process, float] = {}  # when each is to be killed, if it has not been
        self._suspended: set[int] = set()  # the pids that were at the last check
        self._next_suspension_check = 0.0
        self._orders: deque[Callable[[], None]] = deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._watch(self._bell, self._silence_bell)
        self._deadline = float("inf")

    def start(self, on_tick: Callable[[], None]) -> None:
        self._on_tick = on_tick
        self._thread = threading.Thread(target=self._run, name="aici-monitor", daemon=True)
        self._thread.start()

    # These four are for other threads.

    def adopt(self, process: Process) -> None:
        """Expect a process. If it has a parent, that may fork once."""
        self._order(partial(self._adopt, process))

    def stop(self, process: Process) -> None:
        self._order(partial(self._stop, process, ""))

    def await_end(self, process: Process) -> None:
        """Its socket has closed, which most often means that it is dying."""
        self._order(partial(self._await_end, process))

    def close(self) -> None:
        """Wait until the processes, which must all have been stopped, are gone."""
        self._order(self._wind_down)
        self._thread.join()
        self._epoll.close()
        os.close(self._bell)

    def _order(self, order: Callable[[], None]) -> None:
        self._orders.append(order)
        os.eventfd_write(self._bell, 1)

    def _run(self) -> None:
        next_tick = 0.0
        while (now := time.monotonic()) < self._deadline:
            try:
                if now >= next_tick:
                    next_tick = now + self._watchdog.tick_s
                    self._tick(now)
                self._serve(timing.REAP_INTERVAL_S if self._dying else next_tick - now)
            except Exception:
                # Without this thread no limit would hold.
                logger.exception("The sandbox monitor failed")
            if self._deadline < float("inf") and not self._groups:
                return

    def _serve(self, timeout_s: float) -> None:
        ready = self._epoll.poll(timeout_s)
        self._obey()  # a grant is ordered before the guest hears of it
        # Forks come last, since the one who asks may have only just said hello.
        for fd, events in sorted(ready, key=lambda event: event[0] in self._listeners):
            self._handlers[fd](events)
        for process, deadline in list(self._dying.items()):
            if time.monotonic() > deadline:
                self._stop(process, "the controller closed its connection to the server")
            if process.pid or deadline == float("inf"):  # or else its hello is yet to be read
                self._reap(process)

    def _silence_bell(self, events: int) -> None:
        os.eventfd_read(self._bell)
        self._obey()

    def _obey(self) -> None:
        while self._orders:
            self._orders.popleft()()

    def _wind_down(self) -> None:
        self._deadline = time.monotonic() + timing.CLOSE_S
        self._zygote.close()

    def _tick(self, now: float) -> None:
        if self._deadline == float("inf"):
            self._zygote.tend()
            self._on_tick()
            if now > self._next_suspension_check:
                self._next_suspension_check = now + timing.SUSPENSION_CHECK_S
                self._kill_suspended()
        for process, cause in self._watchdog.check(self._groups):
            self._stop(process, cause)
            if not process.pid:
                self._report(process)  # it may never be born, and so never be reaped
        for group in self._groups:
            if group.unclaimed > 0 and now > group.unclaimed_since + timing.HELLO_S:
                self._kill_strays(group, now)

    def _kill_suspended(self) -> None:
        """Whoever needs such a process would wait for ever. A dead one is replaced."""
        zygote = self._zygote.process
        pids = [*self._by_pid, zygote.pid] if zygote.returncode is None else self._by_pid
        before, self._suspended = self._suspended, set(filter(syscalls.is_suspended, pids))
        for pid in before & self._suspended:
            logger.warning("The sandbox process %d was suspended by a signal. Killing it.", pid)
            if process := self._by_pid.get(pid):
                self._stop(process, "the sandbox was suspended from outside", is_blameless=True)
            else:
                zygote.kill()

    def _watch(self, fd: int, handler: Callable[[int], None]) -> None:
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def _unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def _adopt(self, process: Process) -> None:
        self._groups.add(process.group)
        process.group.members.add(process)
        if process.parent:
            process.parent.grants += 1
        self._watch(process.hello.fileno(), partial(self._greet, process))

    def _greet(self, process: Process, events: int) -> None:
        group = process.group
        self._unwatch(process.hello.fileno())
        text, pid, listener = _receive_hello(process.hello)
        if process.parent:
            process.hello.close()
            process.parent = None
            # A fork is the controller's own code from birth. It may not pose as another process.
            if pid in self._by_pid or not _is_in_group(pid, group):
                pid = 0
            else:
                group.unclaimed -= 1
        else:
            group.pgid, group.lifeline, group.listener = pid, process.hello, listener
            if listener is not None:
                self._listeners.add(listener)
                self._watch(listener, partial(self._answer_fork, group))
            elif jail.FORK_GRANTS in self._zygote.ready.layers and text == HELLO:
                text = b"the server is out of descriptors"
        if pid:
            self._by_pid[pid] = process
        process.pid, process.wall_s = pid, 0.0
        if not pid:
            self._stop(process, "")
        elif text != HELLO:
            cause = f"the sandbox could not be started: {text.decode(errors='replace')}"
            self._stop(process, cause, is_blameless=True)
        if process.stopped:
            self._kill(process)

    def _answer_fork(self, group: Group, events: int) -> None:
        assert group.listener is not None
        if not events & select.EPOLLIN:  # no process is left
            self._unwatch(group.listener)
        elif seccomp.answer_fork(group.listener, self._use_grant):
            group.forked_at = time.monotonic()
            if not group.unclaimed:
                group.unclaimed_since = group.forked_at
            group.unclaimed += 1

    def _use_grant(self, pid: int) -> bool:
        process = self._by_pid.get(pid)
        if process is None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            return False
        if not process.grants:
            self._stop(process, "the controller tried to fork without the server's grant")
            return False
        process.grants -= 1
        return True

    def _kill_strays(self, group: Group, now: float) -> None:
        """End forks that never said hello. No limit would apply to them."""
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            if pid not in self._by_pid and _is_in_group(pid, group):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        group.unclaimed_since = now
        if now > group.forked_at + timing.HELLO_S:  # or one may have been born behind the search
            group.unclaimed = 0

    def _await_end(self, process: Process) -> None:
        if not process.stopped:
            self._dying.setdefault(process, time.monotonic() + timing.HANG_UP_S)

    def _stop(self, process: Process, cause: str, is_blameless: bool = False) -> None:
        if not process.stopped:
            process.stopped, process.cause = True, cause
            process.is_blameless = is_blameless or not process.pid
            if process.pid:
                self._kill(process)
            self._cut_off_if_over(process.group)

    def _kill(self, process: Process) -> None:
        if process.pid:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        self._dying[process] = float("inf")

    def _cut_off_if_over(self, group: Group) -> None:
        """Kill all that is left of a run that has ended, whether we know its pid or not."""
        if group.lifeline and all(member.stopped for member in group.members):
            group.lifeline.close()

    def _reap(self, process: Process) -> None:
        status = 0
        if process.pid:
            with suppress(ChildProcessError):
                pid, status = os.waitpid(process.pid, os.WNOHANG)
                if not pid:
                    return
            del self._by_pid[process.pid]
        del self._dying[process]
        process.stopped = True  # its pid may now be another's
        if not process.cause:
            code = os.waitstatus_to_exitcode(status)
            process.cause = self._describe(code) if process.pid else _NOT_STARTED
            process.is_blameless = not process.pid or launch.was_killed(code)
        group = process.group
        group.members.remove(process)
        for member in group.members:
            member.correction = max(member.correction, 0)  # it may now be alone with their pages
        self._cut_off_if_over(group)
        if not group.members:
            self._disband(group)
        self._report(process)

    def _describe(self, status: int) -> str:
        if status == OUT_OF_MEMORY:
            return budget.memory_error(self._config)
        if launch.was_killed(status):
            return f"the sandbox was killed from outside: it {launch.describe_death(status)}"
        cause = f"the controller's process {launch.describe_death(status)}"
        if -status in (signal.SIGSEGV, signal.SIGILL, signal.SIGTRAP):  # also a jailed `abort`
            cause += f"; it may have run out of stack or memory ({flag('memory_mb')})"
        return cause

    def _disband(self, group: Group) -> None:
        self._groups.remove(group)
        if group.lifeline:
            group.lifeline.close()
        if group.listener is not None:
            self._unwatch(group.listener)
            self._listeners.remove(group.listener)
            os.close(group.listener)
            group.listener = None  # the pool may yet grant a fork to the dead
        if group.unclaimed > 0:
            with suppress(ProcessLookupError, ChildProcessError):
                os.killpg(group.pgid, signal.SIGKILL)
                while True:
                    os.waitpid(-group.pgid, 0)
            group.unclaimed = 0


def _receive_hello(hello: socket.socket) -> tuple[bytes, int, int | None]:
    """The text, its sender's pid, and a descriptor. The pid is 0 if the socket just closed."""
    text, ancillary, _, _ = hello.recvmsg(1024, _ROOM_FOR_ANCILLARY, socket.MSG_CMSG_CLOEXEC)
    parts = {kind: data for _, kind, data in ancillary}
    credentials, rights = parts.get(socket.SCM_CREDENTIALS), parts.get(socket.SCM_RIGHTS)
    pid = _CREDENTIALS.unpack(credentials)[0] if text and credentials else 0
    return text, pid, struct.unpack("i", rights)[0] if rights else None


def _is_in_group(pid: int, group: Group) -> bool:
    try:
        return pid > 0 and os.getpgid(pid) == group.pgid
    except OSError:
        return False

"""A pool that puts our own code into a few shared workers, and everything else in private guests.

Whenever a worker will not or cannot go on with a task, the task's `History` starts it again: in
another worker, or in a private sandbox if it may be at fault. The host notices nothing. A lost
worker's standby takes its place, and then only the replies since that copy are replayed.
"""

import itertools
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from vllm_aici.config import MAX_TASK_BYTES, MIB, Config
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import (
    Delegate,
    Delegated,
    Exit,
    Forked,
    GuestMessage,
    HostMessage,
    RequestInfo,
    Sampled,
    Start,
)
from vllm_aici.sandbox import frames, timing, turns
from vllm_aici.sandbox.base import Events, Guest
from vllm_aici.sandbox.frames import Replay
from vllm_aici.sandbox.host.history import MAX_HISTORY_BYTES, History
from vllm_aici.sandbox.host.pool import JailedPool
from vllm_aici.sandbox.host.replay import ReplayPool
from vllm_aici.sandbox.host.standby import Standby
from vllm_aici.sandbox.host.workers import WorkerClient

logger = logging.getLogger(__name__)

# A worker takes this many tasks before the next takes any, since each has a cache of its own.
_TASKS_PER_SHARE = 8
_MAX_WORKERS_LOST = 2  # by one task
_MAX_PROMPT_BYTES = MIB  # that do not count towards the size of a `Start`
# A worker that has filled more of its memory is not copied, as the copy would run out of it too.
_MAX_FILL_TO_COPY = 0.75


@dataclass(eq=False, slots=True)
class Task:
    """A built-in or DeclCtrl controller, or a guest's job, for as long as workers run it."""

    key: int
    guest: "RoutedGuest"
    opening: Start | turns.Job
    history: History = field(default_factory=History)
    worker: WorkerClient | None = None
    workers_lost: int = 0


@dataclass(eq=False, slots=True)
class RoutedGuest:
    """A sequence's task speaks for it while there is one, and otherwise its private guest."""

    _pool: "SharedPool"
    request: RequestInfo
    debt_s: float = 0.0  # of its jobs; infinite once one of them had to leave
    private: Guest | None = None
    task: Task | None = None

    def send(self, message: HostMessage | Replay) -> None:
        if self.task and not isinstance(message, Replay):
            self._pool.reply(self.task, message)
        elif self.private:
            self.private.send(message)

    def fork(self, replies: list[Forked]) -> list[Guest]:
        assert self.private is not None, "a task leaves its worker before it forks"
        return [
            self._pool.adopt(RoutedGuest(self._pool, self.request, self.debt_s), child)
            for child in self.private.fork(replies)
        ]

    def kill(self) -> None:
        self._pool.release(self)


class SharedPool:
    def __init__(
        self, jailed: JailedPool, private: JailedPool | ReplayPool, config: Config
    ) -> None:
        """`private` is `jailed`, or a pool around it if its processes cannot fork."""
        self.jailed = jailed
        self.layers = jailed.layers
        self.modules = jailed.modules
        self.workers: dict[Guest, WorkerClient] = {}
        self._private = private
        self._max_workers = config.shared_workers
        self._max_bytes_to_copy = _MAX_FILL_TO_COPY * turns.MEMORY_SHARES * config.memory_mb * MIB
        self._guests: dict[Guest, RoutedGuest] = {}
        self._tasks: dict[int, Task] = {}
        self._keys = itertools.count(1)
        self._next_check = 0.0
        self._choose_worker()

    def spawn(self, start: Start) -> Guest:
        guest = RoutedGuest(self, start.request)
        if start.may_share:
            self._begin(guest, start)
        else:
            self.adopt(guest, self._private.spawn(replace(start, may_delegate=True)))
        return guest

    def poll(self, timeout_s: float) -> Events:
        events: Events = []
        deadline = time.monotonic() + timeout_s
        while True:
            self.flush()
            sender: Any
            for sender, message in self._private.poll(min(timeout_s, timing.STUCK_CHECK_S)):
                if worker := self.workers.get(sender):
                    self._hear_worker(worker, message, events)
                elif guest := self._guests.get(sender):
                    self._hear_guest(guest, message, events)
            now = time.monotonic()
            if now > self._next_check:
                self._next_check = now + timing.STUCK_CHECK_S
                for worker in [each for each in self.workers.values() if each.due]:
                    if worker.is_stuck():
                        self._lose(worker, "one turn took too long")
            timeout_s = deadline - now
            if events or timeout_s <= 0:
                self.flush()
                return events

    def flush(self) -> None:
        for worker in self.workers.values():
            worker.flush()

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()
        self._private.close()

    # The next three are for guests.

    def reply(self, task: Task, message: HostMessage) -> None:
        frame = task.history.add(message)
        if len(frame) > MAX_TASK_BYTES or len(task.history) > MAX_HISTORY_BYTES:
            self._make_private(task)
        elif task.worker is None:
            self._place(task)
        elif task.key in task.worker.resting:
            self._resume(task.worker, task)
        else:
            task.worker.order_turn(turns.Reply(task.key, frame))
        if type(message) is not Sampled:  # no step's worth of others comes with it
            self.flush()

    def adopt(self, guest: RoutedGuest, private: Guest) -> Guest:
        guest.private = private
        self._guests[private] = guest
        return guest

    def release(self, guest: RoutedGuest) -> None:
        if guest.task:
            self._end(guest.task)
        if guest.private:
            self._guests.pop(guest.private, None)
            guest.private.kill()

    def _hear_guest(self, guest: RoutedGuest, message: GuestMessage, events: Events) -> None:
        if guest.task and type(message) is not Exit:
            message = Exit("the controller sent a message while it waited for a reply", killed=True)
        if type(message) is Delegate:
            self._begin(guest, turns.Job(message.job, guest.request, guest.debt_s))
            return
        events.append((guest, message))
        if type(message) is Exit:
            self.release(guest)

    def _hear_worker(self, worker: WorkerClient, message: object, events: Events) -> None:
        try:
            if isinstance(message, turns.Turns):
                self._hear_turns(worker, message, events)
            elif isinstance(message, turns.Copied):
                worker.standbys.confirm(message.made)
            else:
                self._lose(worker, message.error if isinstance(message, Exit) else "")
        except ControllerError as error:
            self._lose(worker, str(error))

    def _hear_turns(self, worker: WorkerClient, message: turns.Turns, events: Events) -> None:
        for turn in message.turns:
            worker.restore_masks(turn)
            if turn.key in worker.due:
                worker.due.remove(turn.key)
                self._hear_task(self._tasks[turn.key], turn, events)
        worker.renew()
        if message.replay_s > timing.MAX_REPLAY_S and self._needs_copy(worker):
            self._copy(worker)

    def _hear_task(self, task: Task, turn: turns.Turn, events: Events) -> None:
        guest = task.guest
        for message in turn.messages:
            events.append((guest, message))
        if turn.result is not None:
            self._end(task)
            guest.debt_s = turn.debt_s
            guest.send(Delegated(result=turn.result, has_sampled=bool(task.history)))
        elif not turn.messages:
            self._make_private(task)
        elif type(turn.messages[-1]) is Exit:
            self._end(task)
        else:
            task.history.hear(turn.messages)

    def _begin(self, guest: RoutedGuest, opening: Start | turns.Job) -> None:
        task = guest.task = Task(next(self._keys), guest, opening)
        self._tasks[task.key] = task
        prompt_bytes = min(len(opening.prompt), _MAX_PROMPT_BYTES) if type(opening) is Start else 0
        if guest.debt_s == math.inf or len(frames.encode(opening)) > MAX_TASK_BYTES + prompt_bytes:
            self._make_private(task)
        else:
            self._place(task)

    def _place(self, task: Task) -> None:
        """Give a task whose turn it is to a worker, if it deserves one."""
        if task.workers_lost > _MAX_WORKERS_LOST or (worker := self._choose_worker()) is None:
            self._make_private(task)
            return
        task.worker = worker
        worker.keys.add(task.key)
        worker.order_turn(turns.Open(task.key, task.opening, task.history.since()))

    def _resume(self, worker: WorkerClient, task: Task) -> None:
        """Tell a task that a standby has kept, and whose turn it is, what it has missed."""
        worker.order_turn(turns.Reply(task.key, task.history.since(worker.resting.pop(task.key))))

    def _make_private(self, task: Task) -> None:
        self._end(task)
        replay = Replay(task.history.since())
        if isinstance(task.opening, Start):
            self.adopt(task.guest, self._private.spawn(task.opening, replay))
        else:
            task.guest.debt_s = math.inf
            # A replay renews the guest's time, which a job that never got a reply must not.
            task.guest.send(replay.after(Delegated()) if replay.history else Delegated())

    def _end(self, task: Task) -> None:
        del self._tasks[task.key]
        task.guest.task = None
        if task.worker:
            task.worker.drop(task.key)

    def _choose_worker(self) -> WorkerClient | None:
        workers = self.workers.values()
        best = min(workers, key=lambda each: len(each.keys) // _TASKS_PER_SHARE, default=None)
        is_full = best is None or len(best.keys) >= _TASKS_PER_SHARE
        if is_full and len(workers) < self._max_workers:
            return self._add_worker() or best
        return best

    def _add_worker(self, standby: Standby | None = None) -> WorkerClient | None:
        try:
            worker = WorkerClient(self.jailed, standby)
        except OSError:  # out of descriptors
            return None
        self.workers[worker.guest] = worker
        return worker

    def _needs_copy(self, worker: WorkerClient) -> bool:
        return (
            self._private is self.jailed
            and bool(worker.keys)
            and worker.guest.process.growth < self._max_bytes_to_copy
            and worker.standbys.is_outdated(worker.cpu_s)
        )

    def _copy(self, worker: WorkerClient) -> None:
        worker.flush()
        places = {key: self._tasks[key].history.mark() for key in worker.keys}
        worker.standbys.order(places | worker.resting, worker.cpu_s)

    def _take_over(self, lost: WorkerClient) -> WorkerClient | None:
        if (standby := lost.standbys.take()) is None:
            return None
        if heir := self._add_worker(standby):
            self._copy(heir)  # before it takes a turn, which could be its last too
        else:
            standby.guest.kill()
        return heir

    def _lose(self, worker: WorkerClient, cause: str) -> None:
        logger.warning("A shared worker ended, and its runs move elsewhere: %s", cause)
        suspect = worker.current_key
        del self.workers[worker.guest]
        tasks = [self._tasks[key] for key in sorted(worker.keys)]
        for task in tasks:
            task.worker = None
            if task.key == suspect:
                task.workers_lost += 1 + _MAX_WORKERS_LOST
            # A standby's tasks outlast any number of losses that others answer for.
            elif not (suspect and worker.standbys.holds(task.key)):
                task.workers_lost += 1
            if task.workers_lost > _MAX_WORKERS_LOST:
                worker.standbys.forget(task.key)
        heir = self._take_over(worker)
        worker.close()
        for task in tasks:
            is_due = task.key in worker.due  # the others go on when their replies come
            if heir and task.key in heir.resting:
                task.worker = heir
                if is_due:
                    self._resume(heir, task)
            elif is_due:
                self._place(task)

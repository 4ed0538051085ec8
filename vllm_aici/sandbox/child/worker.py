"""A shared worker: one jailed process that takes turns among many tasks.

The controller API makes blocking calls, so each task runs in a greenlet, and a call switches back
to the worker's loop. A task never fails here. One that raises, forks, or takes more than its share
leaves, and the host starts it again under the limits of a private sandbox.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from functools import partial

from greenlet import greenlet
from msgspec.structs import replace

from vllm_aici import isolation
from vllm_aici.config import MAX_PROGRAM_BYTES, MAX_TASK_BYTES
from vllm_aici.controller import generating, session
from vllm_aici.protocol import Exit, Fork, GuestMessage, HostMessage, Sample, Start
from vllm_aici.runtimes import main as runtimes
from vllm_aici.sandbox import frames, timing, turns
from vllm_aici.sandbox.child.guest import SocketChannel
from vllm_aici.sandbox.turns import NO_SLOT, Job, Turn
from vllm_aici.vocabulary import Vocabulary

# A task's last turn holds its result, which grows with its text, so that turn gets more room.
_MAX_LAST_TURN_BYTES = MAX_PROGRAM_BYTES + MAX_TASK_BYTES


class Task:
    """Implements `controller.link.Channel` for the greenlet that it runs."""

    def __init__(self, order: turns.Open, vocabulary: Vocabulary) -> None:
        self.key = order.key
        self.inbox = frames.Splitter(frames.NO_LIMIT)
        self.inbox.buffer += order.replies
        self.said: list[GuestMessage] = []
        self.result: bytes | None = None
        self.debt_s = order.opening.debt_s if isinstance(order.opening, Job) else 0.0
        self.spent_s = 0.0
        self.dropped = False
        self._opening = order.opening
        self._has_begun = False
        self._vocabulary = vocabulary
        self._greenlet = greenlet(self._live)
        self._session: session.Session | None = None
        self._streams = sys.stdout, sys.stderr

    @property
    def ended(self) -> bool:
        return self._greenlet.dead

    def take_turn(self) -> None:
        """Run until the next call, with all that a process holds for its one run put in place."""
        isolation.cache_salt = self._opening.request.cache_salt
        session.swap_session(self._session)
        sys.stdout, sys.stderr = self._streams
        if self._session:
            self._session.link.restart_clock()
        self.said = []
        self._greenlet.switch()
        self._session = session.swap_session(None)
        self._streams = sys.stdout, sys.stderr

    def drop(self) -> None:
        self.dropped = True
        if self._greenlet:  # under way; the collector cannot free a stack that is suspended
            self.take_turn()

    def send(self, message: GuestMessage) -> None:
        self.said.append(message)

    def flush(self) -> None:
        pass

    def receive(self) -> HostMessage:
        if not self._has_begun and isinstance(self._opening, Start):
            self._has_begun = True
            return self._opening
        if not self.dropped:
            self._greenlet.parent.switch()  # type: ignore[union-attr]
        if self.dropped:
            raise session.Cancelled
        return frames.decode_reply(self.inbox.take() or b"")

    def _live(self) -> None:
        if isinstance(opening := self._opening, Start):
            runtimes.serve(self, self._vocabulary)
            return
        try:
            self.result = generating.do_job(self, self._vocabulary, opening.data)
        except BaseException:  # the guest will meet the same fault, and can report it
            self.said = []


class MaskTable:
    """The masks that the host holds too. The oldest makes room."""

    def __init__(self) -> None:
        self._slots: dict[bytes, int] = {}

    def shorten(self, named: list[int], mask: bytes | None) -> bytes | None:
        """Add the mask's slot to `named`, and return the mask unless the host has it there."""
        slots = self._slots
        if (slot := NO_SLOT if mask is None else slots.get(mask)) is not None:
            named.append(slot)
            return None
        assert mask is not None
        is_full = len(slots) == turns.MASK_SLOTS
        slots[mask] = slots.pop(next(iter(slots))) if is_full else len(slots)
        named.append(slots[mask])
        return mask


class Worker:
    def __init__(self, stream: SocketChannel, vocabulary: Vocabulary) -> None:
        self._stream = stream
        self._mark_fd = stream.take_fd()
        self._vocabulary = vocabulary
        self._tasks: dict[int, Task] = {}
        self._answered: deque[Task] = deque()
        self._starting: deque[Task] = deque()
        self._masks = MaskTable()
        self._unreported: list[Turn] = []
        self._cpu_s = self._reported_s = 0.0
        self._replay_s = 0.0  # what the live tasks have spent
        self._silent_s = 0.0  # spent on turns since the host was last written to

    def serve(self) -> None:
        """It ends with the process."""
        isolation.is_shared = True
        incoming = self._stream.incoming
        while True:
            while (body := incoming.take()) is not None:
                if type(frame := turns.decode_orders(body)) is turns.Orders:
                    self._obey(frame.orders)
                else:
                    self._branch()
            self._cpu_s = self._reported_s = time.thread_time()
            while self._answered:
                self._advance(self._answered.popleft())
            until_s = self._cpu_s + timing.STARTING_SLICE_S
            if self._starting:
                self._report()
            while self._starting and self._cpu_s < until_s:
                self._advance(self._starting.popleft())
            self._report()
            incoming.buffer += self._stream.read(wait=not self._starting)

    def _obey(self, orders: Iterable[turns.Order]) -> None:
        for order in orders:
            if type(order) is turns.Open:
                self._tasks[order.key] = Task(order, self._vocabulary)
                self._starting.append(self._tasks[order.key])
            elif task := self._tasks.get(order.key):
                if type(order) is turns.Reply:
                    task.inbox.buffer += order.replies
                    self._answered.append(task)
                else:
                    self._drop(task)

    def _branch(self) -> None:
        try:
            is_copy = self._stream.fork()
        except OSError:
            self._stream.say_now(turns.Copied(made=False))
            return
        if is_copy:
            self._stand_by()
        else:
            self._stream.say_now(turns.Copied(made=True))

    def _stand_by(self) -> None:
        """Sleep until this copy has to take over."""
        os.close(self._mark_fd)
        body = self._stream.incoming.wait(self._stream.read)
        self._mark_fd = self._stream.take_fd()
        self._masks = MaskTable()
        self._answered.clear()
        self._starting.clear()
        for key in self._tasks.keys() - turns.decode_take_over(body).keys:
            self._drop(self._tasks[key])

    def _advance(self, task: Task) -> None:
        if task.dropped:
            return
        self._mark(task.key)
        allowance_s = timing.TURN_ALLOWANCE_S if task.said else 0.0
        task.take_turn()
        before_s, self._cpu_s = self._cpu_s, time.thread_time()
        spent_s = self._cpu_s - before_s
        if not task.inbox.buffer:  # a replayed turn has been paid for
            task.debt_s = max(0.0, task.debt_s + spent_s - allowance_s)
        task.spent_s += spent_s
        self._replay_s += spent_s
        self._silent_s += spent_s
        if _must_leave(task):
            self._unreported.append(Turn(task.key, []))
            self._drop(task)
        elif task.inbox.buffer:  # the host has heard this turn before
            self._starting.append(task)
        else:
            self._unreported.append(self._shorten(task))
            if task.ended:
                self._drop(task)
        if self._cpu_s > self._reported_s + timing.REPORT_S:
            self._report()

    def _shorten(self, task: Task) -> Turn:
        said = task.said
        if not said or type(sample := said[-1]) is not Sample:
            return Turn(task.key, said, result=task.result, debt_s=task.debt_s)
        slots: list[int] = []
        said[-1] = turns.change_masks(sample, partial(self._masks.shorten, slots))
        return Turn(task.key, said, slots)

    def _drop(self, task: Task) -> None:
        del self._tasks[task.key]
        self._replay_s -= task.spent_s
        task.drop()

    def _mark(self, key: int) -> None:
        os.lseek(self._mark_fd, 0, os.SEEK_SET)
        os.write(self._mark_fd, turns.MARK.pack(key, self._cpu_s))

    def _report(self) -> None:
        self._mark(0)
        self._reported_s = self._cpu_s
        if self._unreported or self._silent_s > timing.MAX_SILENCE_S:
            self._stream.say_now(turns.Turns(self._unreported, self._replay_s))
            self._unreported, self._silent_s = [], 0.0


def _must_leave(task: Task) -> bool:
    # One that has ended can slow nobody again, and freeing a long reply takes a while.
    if task.inbox.buffer if task.ended else task.debt_s > timing.MAX_DEBT_S:
        return True
    size = len(task.result or b"")
    for message in task.said:
        if type(message) is Fork or (type(message) is Exit and message.error):
            return True
        if type(message) is not Sample:
            size += len(frames.encode(message))
        elif message.sampling or message.splices:
            size += len(frames.encode(replace(message, mask=None, lease=None)))
    return size > (_MAX_LAST_TURN_BYTES if task.ended else MAX_TASK_BYTES)

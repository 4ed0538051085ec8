"""The host's end of one shared worker."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Sample
from vllm_aici.sandbox import frames, turns
from vllm_aici.sandbox.host.pool import JailedPool
from vllm_aici.sandbox.host.standby import Standby, Standbys
from vllm_aici.sandbox.linux import syscalls
from vllm_aici.sandbox.timing import MAX_TURN_S
from vllm_aici.sandbox.turns import NO_SLOT

# So many orders go out at once, so that the worker begins while the rest are being made.
_ORDERS_PER_WRITE = 16


class WorkerClient:
    def __init__(self, pool: JailedPool, standby: Standby | None = None) -> None:
        """Start a worker, or wake `standby`. Raise `OSError` if the server has no descriptors."""
        # For each task that a standby has kept and not yet resumed, its place in its history.
        self.resting: dict[int, int] = standby.places if standby else {}
        self.keys = set(self.resting)  # of its tasks
        self.due: set[int] = set()  # those whose turn it is
        self._orders: list[turns.Order] = []
        self._masks: dict[int, bytes] = {}
        self._mark_fd = syscalls.memory_file(b"aici-mark", bytes(turns.MARK.size))
        with ExitStack() as undo:
            undo.callback(os.close, self._mark_fd)
            undo.callback(os.close, far_fd := os.dup(self._mark_fd))
            self.guest = standby.guest if standby else pool.start_worker(far_fd)
            undo.pop_all()
        if standby:
            self.guest.process.standby = False
            self.guest.write(frames.encode(turns.TakeOver(list(self.keys))), [far_fd])
        self.standbys = Standbys(pool, self.guest)

    def drop(self, key: int) -> None:
        self.keys.remove(key)
        self.due.discard(key)
        self.resting.pop(key, None)
        self.standbys.forget(key)
        self._order(turns.Drop(key))

    def order_turn(self, order: turns.Open | turns.Reply) -> None:
        self.due.add(order.key)
        self._order(order)

    def _order(self, order: turns.Order) -> None:
        self._orders.append(order)
        if len(self._orders) >= _ORDERS_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        if self._orders:
            self.guest.write(frames.encode(turns.Orders(self._orders)))
            self._orders.clear()
            self.guest.process.waiting = not self.due

    def renew(self) -> None:
        """Tell the watchdog that it has made progress."""
        self.guest.process.renewals += 1
        self.guest.process.waiting = not self.due

    def restore_masks(self, turn: turns.Turn) -> None:
        """Call it for every turn, in order."""
        if not turn.slots:
            return
        if not turn.messages or type(sample := turn.messages[-1]) is not Sample:
            raise ControllerError("a shared worker named a mask that nothing uses")
        turn.messages[-1] = turns.change_masks(sample, partial(self._restore, iter(turn.slots)))

    @property
    def current_key(self) -> int:
        """The task in whose turn it is, or was when it died; 0 between turns."""
        return self._read_mark()[0]

    @property
    def cpu_s(self) -> float:
        """0 until it is born, and once it has died, which the pool will notice."""
        pid = self.guest.process.pid
        try:
            return time.clock_gettime(syscalls.cpu_clock(pid)) if pid else 0.0
        except OSError:
            return 0.0

    def is_stuck(self) -> bool:
        cpu_s = self.cpu_s  # first, or a turn could end between the two readings
        key, since_s = self._read_mark()
        return bool(key) and cpu_s - since_s > MAX_TURN_S

    def close(self) -> None:
        self.standbys.close()
        self.guest.kill()
        os.close(self._mark_fd)

    def _read_mark(self) -> tuple[int, float]:
        return turns.MARK.unpack(os.pread(self._mark_fd, turns.MARK.size, 0))

    def _restore(self, slots: Iterator[int], mask: bytes | None) -> bytes | None:
        if (slot := next(slots, NO_SLOT)) == NO_SLOT:
            return mask
        if mask is not None and 0 <= slot < turns.MASK_SLOTS:
            self._masks[slot] = mask
        elif slot not in self._masks:
            raise ControllerError("a shared worker named a mask that it never sent")
        return self._masks[slot]

"""Counts sandboxes, and decides who may have one. Each live sequence counts as one.

A run with an open `ask` is *waiting*, and any other is *working*. Waiting runs have room of their
own, so clients that never answer cannot keep the others out.

A fork that finds no room waits for it. That cannot deadlock, by the banker's argument: no run needs
more than `max_forks` sandboxes, and a grant always leaves the largest run enough to get that many.
So that run can finish, and what it gives back is enough for any other.
"""

from dataclasses import dataclass, field

from vllm_aici.config import Config
from vllm_aici.core.sequence import Sequence


@dataclass(eq=False, slots=True)
class Share:
    """What one run holds."""

    size: int = 0
    asking: set[Sequence] = field(default_factory=set)


class Admission:
    def __init__(self, config: Config) -> None:
        self._max_forks = config.max_forks
        self._max_working = config.max_sequences
        self._max_waiting = config.max_waiting
        # New runs stop at `max_sequences`. The rest is for the forks of those that have started.
        self.ceiling = max(
            2 * config.max_sequences, config.max_sequences + config.max_waiting + config.max_forks
        )
        self.live = 0
        self.waiting = 0  # of `live`
        self.forks: dict[Sequence, tuple[Share, int]] = {}  # that wait, and how many each needs
        self._shares: set[Share] = set()
        self._changed = False  # since `next_fork` last found none

    @property
    def waiting_runs(self) -> int:
        return sum(bool(share.asking) for share in self._shares)

    @property
    def room_for_runs(self) -> int:
        """How many new runs may start now. Forks go first."""
        if any(not share.asking for share, _ in self.forks.values()):
            return 0
        return max(0, self._max_working - (self.live - self.waiting))

    def add(self, share: Share) -> None:
        self._shares.add(share)
        self._resize(share, 1)

    def remove(self, share: Share, sequence: Sequence) -> None:
        self.forks.pop(sequence, None)
        self.end_ask(share, sequence)
        self._resize(share, -1)
        if not share.size:
            self._shares.remove(share)

    def begin_ask(self, share: Share, sequence: Sequence) -> bool:
        """Return whether there is room to wait."""
        if not share.asking:
            if self.waiting + share.size > self._max_waiting:
                return False
            self.waiting += share.size
            self._changed = True
        share.asking.add(sequence)
        return True

    def end_ask(self, share: Share, sequence: Sequence) -> None:
        if sequence in share.asking:
            share.asking.remove(sequence)
            if not share.asking:
                self.waiting -= share.size
                self._changed = True

    def may_fork(self, share: Share, sequence: Sequence, needed: int) -> bool:
        """If not, the sequence waits until `next_fork` returns it."""
        if not (self.forks or share.asking) and self.live + needed <= self._working_room:
            return True
        self.forks[sequence] = share, needed
        self._changed = True
        return False

    def next_fork(self) -> Sequence | None:
        """A sequence whose wait is over. Make its forks before asking again."""
        if not (self.forks and self._changed):
            return None
        largest = max(share.size for share in self._shares)
        largest_working = max((s.size for s in self._shares if not s.asking), default=0)
        is_first = True
        for sequence, (share, needed) in self.forks.items():
            size = share.size + needed
            if share.asking:
                fits = self.waiting + needed <= self._max_waiting
            elif share.size == largest_working:
                fits = True
            else:  # in turn, or small forks could starve a large one
                others = self.live - self.waiting + needed - max(size, largest_working)
                fits, is_first = is_first and others <= self._working_room, False
            if fits and self.live + needed - max(size, largest) + self._max_forks <= self.ceiling:
                del self.forks[sequence]
                return sequence
        self._changed = False
        return None

    @property
    def _working_room(self) -> int:
        """For all working runs but the largest."""
        return self.ceiling - self._max_waiting - self._max_forks

    def _resize(self, share: Share, change: int) -> None:
        share.size += change
        self.live += change
        self.waiting += change if share.asking else 0
        self._changed = True

"""Sleeping copies of a shared worker, which bound how much its loss makes the host replay.

Once its live tasks have taken `MAX_REPLAY_S` of CPU time together, a worker forks a copy, and
replaces that after each further as much. The price is that it then copies the pages that it writes
to. When the worker is lost, the copy drops the task that was at work and those that have ended,
makes a copy of its own, and replays only the replies since it was made.

More is replayed where there is no recent copy: where forks are denied, where the copy was killed
too, or where the worker has filled most of its memory. Tasks that were cheap only because their
grammars were cached cause no copy, so their replay compiles those again.
"""

from dataclasses import dataclass

from vllm_aici.errors import ControllerError
from vllm_aici.sandbox.host.pool import JailedGuest, JailedPool
from vllm_aici.sandbox.timing import MAX_REPLAY_S


@dataclass(slots=True)
class Standby:
    guest: JailedGuest
    places: dict[int, int]  # by key, how far each task had come in its history; live tasks only


class Standbys:
    """One worker's latest copy, and the one that it has been told to make.

    A copy counts only once the worker has confirmed it. By then the host has heard every turn that
    came before, so a task whose turn it is cannot be past that turn in the copy. Either copy may
    have ended since.
    """

    def __init__(self, pool: JailedPool, worker: JailedGuest) -> None:
        self.latest: Standby | None = None
        self.ordered: Standby | None = None
        self._pool = pool
        self._worker = worker
        self._ordered_at_s = 0.0  # on the worker's CPU clock

    def is_outdated(self, cpu_s: float) -> bool:
        return not self.ordered and cpu_s - self._ordered_at_s > MAX_REPLAY_S

    def order(self, places: dict[int, int], cpu_s: float) -> None:
        """The replies up to `places` must have been written to the worker."""
        self._ordered_at_s = cpu_s
        copy = self._pool.branch(self._worker)
        if isinstance(copy, JailedGuest):
            copy.process.standby = True
            self.ordered = Standby(copy, places)
        else:
            copy.kill()

    def confirm(self, made: bool) -> None:
        if not self.ordered:
            raise ControllerError("a shared worker made a copy that nobody had asked for")
        if made:
            self.latest, self.ordered = self.ordered, self.latest
        if self.ordered:
            self.ordered.guest.kill()
        self.ordered = None

    def forget(self, key: int) -> None:
        """A copy is released with the last of its tasks."""
        for standby in filter(None, (self.latest, self.ordered)):
            standby.places.pop(key, None)
            if not standby.places:
                standby.guest.kill()

    def holds(self, key: int) -> bool:
        return (standby := self._usable()) is not None and key in standby.places

    def take(self) -> Standby | None:
        if standby := self._usable():
            self.latest = None
        return standby

    def close(self) -> None:
        for standby in filter(None, (self.latest, self.ordered)):
            standby.guest.kill()

    def _usable(self) -> Standby | None:
        """The latest copy, unless it is known to be dead."""
        standby = self.latest
        if standby is None or standby.guest.ended or standby.guest.process.stopped:
            return None
        return standby

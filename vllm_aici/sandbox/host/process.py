"""What the pool and its monitor thread know about processes.

Each field is written by one of the two, as marked, so neither needs a lock.
"""

import socket
from dataclasses import dataclass, field
from math import inf


@dataclass(eq=False, slots=True)
class Group:
    """A run's processes. They share a process group and a seccomp filter. The monitor's."""

    members: set["Process"] = field(default_factory=set)
    pgid: int = 0
    lifeline: socket.socket | None = None
    listener: int | None = None
    unclaimed: int = 0  # forks that went ahead and have not said hello
    unclaimed_since: float = 0.0
    forked_at: float = 0.0


@dataclass(eq=False, slots=True)
class Process:
    channel: socket.socket
    hello: socket.socket  # the kernel tells us who writes to it
    group: Group
    parent: "Process | None" = None

    # The pool's.
    in_use: bool = False  # not a spare
    shared: bool = False  # a worker, which keeps its tasks to their shares by itself
    standby: bool = False  # a worker's sleeping copy, which no run depends on
    starting: bool = True  # it has not given its first answer
    waiting: bool = False  # we owe it a reply
    unsent: bool = False  # part of a reply did not fit in the socket
    renewals: int = 0
    source_bytes: int = 0  # memory that it may take beyond the limit
    inbox: bytearray = field(default_factory=bytearray)  # what we hold of its unfinished frame

    # The monitor's.
    pid: int = 0
    grants: int = 0
    warned: bool = False
    stopped: bool = False
    cause: str = ""
    is_blameless: bool = False  # it ended, or never began, through no fault of its controller
    seen_renewals: int = 0
    seen_starting: bool = True
    cpu_at_renewal: float = 0.0
    wall_s: float = 0.0  # since the renewal, without the time spent waiting for the host
    cpu_at_growth: float = -inf
    growth: int = 0  # the memory that it maps, beyond what the zygote does
    cpu_at_correction: float = 0.0
    correction: int = 0  # plus the zygote's pages that it has copied, minus those that forks share

    @property
    def memory(self) -> int:
        """Its part of the total."""
        return max(self.growth + self.correction, 0) + len(self.inbox)

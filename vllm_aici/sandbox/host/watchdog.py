"""Finds the guests that are over a limit."""

import logging
import os
import select
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from vllm_aici.config import MIB, Config, flag
from vllm_aici.sandbox import budget, timing
from vllm_aici.sandbox.host.process import Group, Process
from vllm_aici.sandbox.linux import jail, memory, syscalls

logger = logging.getLogger(__name__)

_STACK = 8 * MIB

Verdicts = Iterator[tuple[Process, str]]


def available_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit on our control group."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limit = root / "sys/fs/cgroup" / controllers / folder / name
                    sizes.append(int(limit.read_text()))
    return min(sizes)


class Watchdog:
    def __init__(self, config: Config, zygote_memory: int) -> None:
        self.tick_s = min(max(min(config.step_cpu_ms, config.init_timeout_ms) / 10, 10), 100) / 1000
        self._config = config
        self._zygote_memory = zygote_memory
        self._total_memory = config.total_memory_mb * MIB or available_memory() // 4
        self._grace_s = timing.TRACEBACK_GRACE_S + 3 * self.tick_s
        self._checked = time.monotonic()
        for weaker in memory.weaker_limits():
            logger.warning("A limit on controllers is weaker here. %s", weaker)

    def check(self, groups: Collection[Group]) -> Verdicts:
        """Yield the processes to stop, and why. The caller stops each before asking for more."""
        before, self._checked = self._checked, time.monotonic()
        # After a long gap the whole machine may have stood still, which is no guest's fault.
        elapsed = min(self._checked - before, 2 * self.tick_s)
        total = 0
        for group in groups:
            for process in _live(group):
                if cause := self._check_one(process, elapsed):
                    yield process, cause
                else:
                    total += process.memory
        if total > self._total_memory:
            yield from self._shed(groups)

    def _check_one(self, process: Process, elapsed: float) -> str:
        if not process.pid:
            process.wall_s += elapsed
            return "the sandbox did not start in time" if process.wall_s > timing.BIRTH_S else ""
        try:
            cpu = time.clock_gettime(syscalls.cpu_clock(process.pid))
        except OSError:  # it has died, and the pool will notice
            return ""
        if cpu - process.cpu_at_growth > timing.CPU_BETWEEN_GROWTHS_S:
            process.cpu_at_growth = cpu
            self._measure_growth(process)
            # RLIMIT_DATA counts neither page tables nor pages that were made read-only.
            allowed = self._config.memory_mb * MIB + jail.MEMORY_RESERVE + _STACK
            if process.growth > allowed + process.source_bytes:
                return budget.memory_error(self._config)
        if cpu - process.cpu_at_correction > timing.CPU_BETWEEN_CORRECTIONS_S:
            process.cpu_at_correction = cpu
            self._measure_exactly(process)
        return self._check_time(process, cpu, elapsed)

    def _check_time(self, process: Process, cpu: float, elapsed: float) -> str:
        renewals, starting = process.renewals, process.starting
        if renewals != process.seen_renewals or starting != process.seen_starting:
            process.seen_renewals, process.seen_starting = renewals, starting
            process.cpu_at_renewal, process.wall_s = cpu, 0.0
            return ""
        if not process.waiting and not _waits_to_be_read(process):
            process.wall_s += elapsed
        elif process.shared and not process.waiting:
            process.cpu_at_renewal = cpu  # it has reported, and the engine is busy with a step
        config = self._config
        used = cpu - process.cpu_at_renewal
        wall_limit = config.init_timeout_ms / 1000 if starting else budget.stall_s(config)
        wall = process.wall_s
        if wall > wall_limit:  # other runs may have kept it from the CPU
            wall -= _time_in_run_queue(process.pid)
        if not starting:
            if used > config.step_cpu_ms / 1000 + self._grace_s:
                return budget.cpu_error(config)
            return budget.stall_error(config) if wall > wall_limit else ""
        over = max(used, wall) - wall_limit
        if over > 0 and not process.warned:
            process.warned = True
            os.kill(process.pid, signal.SIGUSR1)  # its own alarm does not notice a sleep
            return ""
        return budget.init_error(config) if over > self._grace_s else ""

    def _measure_growth(self, process: Process) -> None:
        with suppress(OSError, KeyError):  # it has died
            status = syscalls.read_sizes(f"/proc/{process.pid}/status")
            process.growth = memory.anonymous(status) + status.get("VmPTE", 0) - self._zygote_memory

    def _measure_exactly(self, process: Process) -> None:
        self._measure_growth(process)
        with suppress(OSError, KeyError):
            sizes = syscalls.read_sizes(f"/proc/{process.pid}/smaps_rollup")
            growth = sizes["Anonymous"] - self._zygote_memory
            # Pages shared between forks count once. The kernel does not tell them from the
            # zygote's, so forks are charged a share of those too, up to their own growth.
            share = max(sizes["Private_Dirty"], min(growth, sizes["Pss_Anon"]))
            process.correction = share - growth

    def _shed(self, groups: Collection[Group]) -> Verdicts:
        """End the standbys, and then fail the largest runs until the rest fit."""
        for group in groups:
            for process in _live(group):
                # A standby's share would grow unseen, as its worker writes to their pages.
                if process.standby:
                    yield process, "its memory is needed"
                else:
                    self._measure_exactly(process)
        sizes = {group: sum(process.memory for process in _live(group)) for group in groups}
        cause = (
            f"all controllers together need more memory than {self._total_memory // MIB} MiB "
            f"({flag('total_memory_mb')}), and this run was the largest"
        )
        while sum(sizes.values()) > self._total_memory:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest]
            for process in _live(largest):
                yield process, cause


def _live(group: Group) -> list[Process]:
    return [process for process in group.members if process.in_use and not process.stopped]


def _time_in_run_queue(pid: int) -> float:
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # not every kernel keeps it
        return 0.0


def _waits_to_be_read(process: Process) -> bool:
    """Whether its socket needs the host, which may be paused or deep in a step."""
    poll = select.poll()
    try:
        poll.register(process.channel, select.POLLIN | (select.POLLOUT if process.unsent else 0))
    except ValueError:  # the pool has just closed it
        return True
    return bool(poll.poll(0))

"""What /proc tells of a process's memory. gVisor, and Linux before 5.3, tell less."""

from contextlib import suppress

from vllm_aici.config import flag
from vllm_aici.sandbox.linux import syscalls


def anonymous(status: dict[str, int]) -> int:
    """Resident bytes that no file backs or, where the kernel does not say, all resident bytes."""
    return status["RssAnon"] if "RssAnon" in status else status["VmRSS"]


def weaker_limits() -> list[str]:
    """A sentence for each limit that this kernel lets us enforce only roughly."""
    status, rollup = syscalls.read_sizes("/proc/self/status"), {}
    with suppress(OSError):
        rollup = syscalls.read_sizes("/proc/self/smaps_rollup")
    found = []
    if not {"RssAnon", "VmPTE"} <= status.keys():
        found.append(
            f"{flag('memory_mb')} is measured by the whole resident size, so it counts libraries "
            "and not page tables: this kernel has no RssAnon or VmPTE"
        )
    if "Pss_Anon" not in rollup:
        found.append(
            f"{flag('total_memory_mb')} counts pages that forks share once for each fork: this "
            "kernel has no Pss_Anon in smaps_rollup"
        )
    return found

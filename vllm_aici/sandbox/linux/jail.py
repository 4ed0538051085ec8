"""The layers of the jail: which of them this machine has, and closing them on a process."""

import mmap
import os
import resource
import struct
from collections.abc import Callable, Collection
from contextlib import suppress

from vllm_aici.config import MIB, Config, flag
from vllm_aici.sandbox import launch
from vllm_aici.sandbox.linux import seccomp, syscalls

NO_NEW_PRIVS = "no_new_privs"
RLIMITS = "rlimits"
LANDLOCK = "landlock"
SECCOMP = "seccomp"
FORK_GRANTS = "seccomp-notify"
REQUIRED = (NO_NEW_PRIVS, RLIMITS, SECCOMP)

# Room above the limit in which to report a MemoryError.
MEMORY_RESERVE = 8 * MIB
# For mappings that cannot be written. Wasm reserves 4 GiB for each memory.
_ADDRESS_SPACE = 16 << 30
_NICE = 5
_CAPABILITY_VERSION = 0x20080522


def probe() -> dict[str, str]:
    """Try each layer in a throwaway process. Map it to why it failed, or to "" if it works."""
    trials: dict[str, Callable[[], object]] = {
        NO_NEW_PRIVS: lambda: None,
        RLIMITS: _limit_resources,
        LANDLOCK: _deny_all_paths,
        SECCOMP: lambda: seccomp.restrict(may_fork=False),
        FORK_GRANTS: _try_fork_grant,
    }
    return {layer: _attempt(trial) for layer, trial in trials.items()}


def usable_layers(config: Config) -> list[str]:
    """The layers that work here. Raise if they do not make a jail, unless that is allowed."""
    problems = probe()
    missing = [f"{layer} ({problems[layer]})" for layer in REQUIRED if problems[layer]]
    if missing and not config.unsafe_no_sandbox:
        raise RuntimeError(
            f"controllers cannot be jailed here, for lack of {', '.join(missing)}. If you trust "
            f"every client with this machine, pass {flag('unsafe_no_sandbox')}."
        )
    return [layer for layer, problem in problems.items() if not problem]


def drop_privileges(layers: Collection[str]) -> None:
    """Close every layer but seccomp. What is forked afterwards inherits them."""
    if NO_NEW_PRIVS in layers:
        _drop_capabilities()
    if RLIMITS in layers:
        _limit_resources()
    if LANDLOCK in layers:
        _deny_all_paths()


def yield_to_engine() -> None:
    """Do not preempt the host when it wakes us, and be first to go when memory runs out."""
    with suppress(OSError):
        os.nice(_NICE)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")


def keep_only(*fds: int) -> None:
    """Close every other descriptor, and point the standard ones at /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in fds:
            with suppress(OSError):  # the listing's own descriptor is in it
                os.close(fd)


def limit_memory(status: dict[str, int], allowance: int) -> None:
    """Allow this many bytes above the sizes in `status`, read from /proc/self/status."""
    lower_limit(resource.RLIMIT_DATA, status["VmData"] + allowance + MEMORY_RESERVE)
    lower_limit(resource.RLIMIT_AS, status["VmSize"] + allowance + _ADDRESS_SPACE)


def has_room(size: int) -> bool:
    """Whether this process could take so many more bytes, and leave its reserve untouched."""
    try:
        mmap.mmap(-1, size + MEMORY_RESERVE, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True


def _drop_capabilities() -> None:
    syscalls.syscall("prctl", syscalls.PR_SET_NO_NEW_PRIVS, 1)
    syscalls.syscall("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def _limit_resources() -> None:
    # Unlike 0, a limit of 1 also stops a dump that is piped to a program.
    lower_limit(resource.RLIMIT_CORE, 1)
    lower_limit(resource.RLIMIT_MEMLOCK, 0)
    lower_limit(resource.RLIMIT_STACK, 8 * MIB)


def lower_limit(kind: int, limit: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        limit = min(limit, ceiling)
    resource.setrlimit(kind, (limit, limit))


def _deny_all_paths() -> None:
    """Apply a Landlock ruleset that handles every right this kernel knows, and grants none."""
    version = syscalls.syscall("landlock_create_ruleset", 0, 0, 1)
    file_rights = {1: 13, 2: 14, 3: 15, 4: 15}.get(version, 16)
    tcp = 0b11 if version >= 4 else 0
    signals_and_sockets = 0b11 if version >= 6 else 0
    handled = struct.pack("QQQ", (1 << file_rights) - 1, tcp, signals_and_sockets)
    ruleset = syscalls.syscall("landlock_create_ruleset", handled, len(handled))
    syscalls.syscall("landlock_restrict_self", ruleset)
    os.close(ruleset)


def _try_fork_grant() -> None:
    # Linux has had listeners since 5.0, but letting the call go ahead came later.
    major, minor = os.uname().release.split(".")[:2]
    if (int(major), int(minor)) < (5, 5):
        raise OSError("it needs Linux 5.5")
    seccomp.listen_for_forks()


def _attempt(trial: Callable[[], object]) -> str:
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _drop_capabilities()
            trial()
        except Exception as error:
            os.write(writer, str(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        problem = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return problem or (f"the trial {launch.describe_death(status)}" if status else "")

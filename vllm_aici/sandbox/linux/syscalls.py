"""System calls that Python's standard library does not wrap, or not in every build."""

import ctypes
import fcntl
import os
import signal
import sys

# Numbers on x86-64 and on aarch64.
_NUMBERS = {
    "brk": (12, 214),
    "capset": (126, 91),
    "clock_getres": (229, 114),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "clone": (56, 220),
    "clone3": (435, 435),
    "close": (3, 57),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "futex": (202, 98),
    "getpid": (39, 172),
    "getrandom": (318, 278),
    "getrusage": (98, 165),
    "gettid": (186, 178),
    "gettimeofday": (96, 169),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "lseek": (8, 62),
    "madvise": (28, 233),
    "membarrier": (324, 283),
    "memfd_create": (319, 279),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "mremap": (25, 216),
    "munmap": (11, 215),
    "nanosleep": (35, 101),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "read": (0, 63),
    "recvmsg": (47, 212),
    "restart_syscall": (219, 128),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "sched_yield": (24, 124),
    "seccomp": (317, 277),
    "setitimer": (38, 103),
    "sigaltstack": (131, 132),
    "write": (1, 64),
    "writev": (20, 66),
}
_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHES = (0xC000003E, 0xC00000B7)
_MACHINE = os.uname().machine

_CLONE_PARENT = 0x8000
SIBLING_FLAGS = _CLONE_PARENT | signal.SIGCHLD

_MFD_CLOEXEC_ALLOW_SEALING = 1 | 2
_F_ADD_SEALS, _F_SEAL_SHRINK_GROW = 1033, 2 | 4

PR_SET_PDEATHSIG = 1
PR_SET_NO_NEW_PRIVS = 38

# PyDLL keeps the GIL during a call, so a clone starts with a consistent interpreter.
_syscall = ctypes.PyDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


def _column() -> int:
    if sys.platform != "linux" or _MACHINE not in _MACHINES or sys.maxsize < 1 << 32:
        raise OSError(f"it needs 64-bit Linux on {' or '.join(_MACHINES)}")
    return _MACHINES.index(_MACHINE)


def audit_arch() -> int:
    return _AUDIT_ARCHES[_column()]


def number(name: str) -> int:
    return _NUMBERS[name][_column()]


def syscall(name: str, *arguments: int | bytes) -> int:
    """Call the kernel. `bytes` are passed by address, and missing arguments are zero."""
    words = (number(name), *arguments, *[0] * (6 - len(arguments)))
    result: int = _syscall(*(ctypes.c_long(w) if isinstance(w, int) else w for w in words))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def fork_sibling() -> bool:
    """Fork a single-threaded process, and return whether this is the copy.

    The copy is a child of the caller's parent. Every guest is therefore a child of the host,
    which learns how it died, and whose signals cannot reach a recycled pid. No at-fork hooks
    run: they repair the state of other threads, and would record the new pid.
    """
    return syscall("clone", SIBLING_FLAGS) == 0


def memory_file(name: bytes, content: bytes) -> int:
    """The descriptor of a file that has no path, and can never change its size.

    A Python that was built for an old C library, as conda-forge's is, has no `os.memfd_create`.
    """
    with open(syscall("memfd_create", name, _MFD_CLOEXEC_ALLOW_SEALING), "wb") as file:
        file.write(content)
        file.flush()
        fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK_GROW)
        return os.dup(file.fileno())


def is_suspended(child_pid: int) -> bool:
    """Whether a signal such as SIGSTOP holds a child of this process."""
    try:
        return os.waitid(os.P_PID, child_pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # it has ended
        return False


def cpu_clock(pid: int) -> int:
    """The clock id of a process's CPU time, as `clock_getcpuclockid` computes it."""
    return ~pid << 3 | 2


def read_sizes(path: str) -> dict[str, int]:
    """The lines of a /proc file that are in kB, as bytes."""
    with open(path) as file:
        lines = [line.split() for line in file.read().splitlines() if line.endswith(" kB")]
    return {line[0].rstrip(":"): int(line[1]) * 1024 for line in lines}

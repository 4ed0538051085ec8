"""The system calls that a jailed process may make, and the host's side of granting a fork."""

import ctypes
import errno
import fcntl
import mmap
import struct
from collections.abc import Callable, Iterable
from functools import cache

from vllm_aici.sandbox.linux import syscalls

# A guest keeps this descriptor open whether it likes it or not. See `guest._tie_to_host`.
LIFELINE_FD = 3

_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_ERRNO = 0x00050000
_KILL = 0x80000000
_DENY = _ERRNO | errno.EPERM

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16

_SET_MODE_FILTER = 1
_FLAG_NEW_LISTENER = 8
_NOTIF_RECV = 0xC0502100
_NOTIF_SEND = 0xC0182101
_NOTIF_CONTINUE = 1

_UNCONDITIONAL = (
    *("read", "write", "writev", "recvmsg", "lseek"),
    *("brk", "munmap", "mremap", "mprotect"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sigaltstack", "restart_syscall"),
    *("gettimeofday", "nanosleep", "setitimer", "getrusage", "sched_yield"),
    *("getrandom", "exit", "exit_group"),
)
# Shared, growing and huge mappings would escape RLIMIT_DATA.
_MAP_TYPE_GROWSDOWN_HUGETLB = 0xF | 0x100 | 0x40000
_MADV_NORMAL_DONTNEED_FREE = (0, 4, 8)
_FUTEX_PRIVATE = 128
_MEMBARRIER_OWN_THREADS = (0, 8, 16, 32, 64)
# Negative ids name the CPU clocks of other processes.
_FIXED_CLOCKS = range(8)

Code = list[bytes]


def restrict(*, may_fork: bool) -> None:
    """Allow only calls that affect this process alone, or descriptors that it already has."""
    _install(allow_list(may_fork), 0)


def listen_for_forks() -> int:
    """Make each fork wait for an answer on the returned descriptor."""
    return _install(_program({"clone": _return(_NOTIFY)}, _ALLOW), _FLAG_NEW_LISTENER)


def answer_fork(listener: int, may_fork: Callable[[int], bool]) -> bool:
    """Answer one waiting fork by its pid, and return whether it goes ahead."""
    request = bytearray(80)
    try:
        fcntl.ioctl(listener, _NOTIF_RECV, request)
        ticket, pid = struct.unpack_from("QI", request)
        granted = may_fork(pid)
        error, flags = (0, _NOTIF_CONTINUE) if granted else (-errno.EPERM, 0)
        fcntl.ioctl(listener, _NOTIF_SEND, struct.pack("QqiI", ticket, 0, error, flags))
    except FileNotFoundError:  # the caller has died
        return False
    return granted


@cache
def allow_list(may_fork: bool) -> bytes:
    rules = {name: _return(_ALLOW) for name in _UNCONDITIONAL}
    rules |= {
        "close": _match(0, [LIFELINE_FD], then=_DENY, otherwise=_ALLOW),
        "mmap": _match(3, [mmap.MAP_PRIVATE], mask=_MAP_TYPE_GROWSDOWN_HUGETLB),
        "madvise": _match(2, _MADV_NORMAL_DONTNEED_FREE),
        "futex": _match(1, [_FUTEX_PRIVATE], mask=_FUTEX_PRIVATE),
        "membarrier": _match(0, _MEMBARRIER_OWN_THREADS),
        "clock_gettime": _match(0, _FIXED_CLOCKS),
        "clock_getres": _match(0, _FIXED_CLOCKS),
        "clock_nanosleep": _match(0, _FIXED_CLOCKS),
        "prlimit64": _match(0, [0]),  # its own limits, which it can only lower
        # Pids count the processes of the whole machine, so these return 0.
        "getpid": _return(_ERRNO),
        "gettid": _return(_ERRNO),
        # A filter cannot read the arguments of clone3. This error makes libc try clone.
        "clone3": _return(_ERRNO | errno.ENOSYS),
    }
    if may_fork:
        rules["clone"] = _match(0, [syscalls.SIBLING_FLAGS])
    return _program(rules, _DENY)


def _instruction(code: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, operand)


def _return(action: int) -> Code:
    return [_instruction(_RETURN, action)]


def _when(value: int, body: Code) -> Code:
    return [_instruction(_JUMP_IF_EQUAL, value, if_false=len(body)), *body]


def _match(
    argument: int,
    values: Iterable[int],
    *,
    mask: int = 0xFFFFFFFF,
    then: int = _ALLOW,
    otherwise: int = _DENY,
) -> Code:
    """Decide by an argument's low 32 bits. The kernel ignores the rest of these arguments."""
    code = [_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument), _instruction(_AND, mask)]
    for value in values:
        code += _when(value, _return(then))
    return code + _return(otherwise)


def _program(rules: dict[str, Code], default: int) -> bytes:
    code = [
        _instruction(_LOAD, _ARCH_OFFSET),
        _instruction(_JUMP_IF_EQUAL, syscalls.audit_arch(), if_true=1),
        *_return(_KILL),
        _instruction(_LOAD, _NUMBER_OFFSET),
    ]
    for name, body in rules.items():
        code += _when(syscalls.number(name), body)
    return b"".join(code + _return(default))


def _install(program: bytes, flags: int) -> int:
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    return syscalls.syscall("seccomp", _SET_MODE_FILTER, flags, header)

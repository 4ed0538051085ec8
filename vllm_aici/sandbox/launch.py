"""Starting helper processes, and describing how they ended."""

import os
import signal
import sys
from pathlib import Path

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import {0}; {0}.{1}()"
# A jailed process can send no signals, and none of its mistakes raises these.
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")


def has_jail() -> bool:
    return sys.platform == "linux"


def command(module: str, function: str, *, isolated: bool = True) -> list[str]:
    """Call a function in a new Python that finds the same packages as this one."""
    paths = [path for path in sys.path if os.path.isabs(path)]
    paths.append(str(Path(__file__).parents[2]))
    options = ["-I"] if isolated else []
    bootstrap = _BOOTSTRAP.format(module, function)
    return [sys.executable, *options, "-X", "utf8", "-c", bootstrap, *paths]


def bare_environment() -> dict[str, str]:
    """Nothing of the server's, but for where some builds of Python find their libraries."""
    return {
        name: os.environ[name] for name in ["LD_LIBRARY_PATH", "SYSTEMROOT"] if name in os.environ
    }


def was_killed(status: int) -> bool:
    """Whether another process ended it, or the kernel for lack of memory."""
    return any(-status == getattr(signal, name, None) for name in _FROM_OUTSIDE)


def describe_death(status: int) -> str:
    """How a process ended, from its exit code in the form that `subprocess` uses."""
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"

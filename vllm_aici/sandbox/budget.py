"""The rules of the time and memory limits, and the guest's own gentle enforcement of them.

The host's watchdog has the last word, but it can only kill. Shortly before it would, a guest
interrupts itself with an exception, which gives the user a traceback.
"""

import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from vllm_aici import protocol
from vllm_aici.config import MIB, Config, flag
from vllm_aici.sandbox.timing import ALARM_PERIOD_S, NEAR_LIMIT_PERIOD_S

# Neither these calls nor their replies are progress, so they do not renew a budget.
QUERIES = frozenset(
    {protocol.ReadVar, protocol.WriteVar, protocol.ListSequences, protocol.Delegate}
)
_QUERY_REPLIES = frozenset(
    {protocol.Variable, protocol.Written, protocol.Sequences, protocol.Refused}
)
CALLS = frozenset(protocol.Call.__args__)
_NEAR_LIMIT_BYTES = 64 * MIB


def is_progress(reply: protocol.Message) -> bool:
    if type(reply) is protocol.Delegated:
        return reply.has_sampled
    return type(reply) not in _QUERY_REPLIES


def init_error(config: Config) -> str:
    limit = f"{config.init_timeout_ms} ms ({flag('init_timeout_ms')})"
    return f"the controller gave no first answer within {limit}"


def cpu_error(config: Config) -> str:
    limit = f"{config.step_cpu_ms} ms ({flag('step_cpu_ms')})"
    return f"the controller used more CPU time for one answer than {limit}"


def stall_s(config: Config) -> float:
    """How long a guest may go without an answer, even if it uses no CPU."""
    return max(15 * config.step_cpu_ms, config.init_timeout_ms) / 1000


def stall_error(config: Config) -> str:
    flags = f"15 x {flag('step_cpu_ms')}, and at least {flag('init_timeout_ms')}"
    return f"the controller gave no answer for {stall_s(config):g} s ({flags})"


def memory_error(config: Config) -> str:
    return f"the controller needs more memory than {config.memory_mb} MiB ({flag('memory_mb')})"


class TimeLimitExceeded(BaseException):
    """Not an `Exception`, so that a controller's `except Exception` does not hide it."""

    __module__ = "builtins"  # for a traceback that names none of our modules


class Alarm:
    """Raises in a guest that is out of time or memory. Renewing it takes no system call."""

    def __init__(self, config: Config) -> None:
        self.starting = True
        self.renewed = False
        self.muted = False  # an exception now could leave half a frame on the stream
        self.has_room: Callable[[int], bool] = lambda size: True  # below the memory limit
        self._config = config
        self._since = 0.0
        self._rang = False
        self._was_over_memory = False

    def start(self) -> None:
        if hasattr(signal, "setitimer"):  # not on Windows
            self._since = time.thread_time()
            signal.signal(signal.SIGPROF, self._check)
            signal.signal(signal.SIGALRM, self._check)
            signal.signal(signal.SIGUSR1, self._out_of_wall_time)
            signal.setitimer(signal.ITIMER_PROF, ALARM_PERIOD_S, ALARM_PERIOD_S)

    def stop(self) -> None:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _check(self, signum: int, frame: FrameType | None) -> None:
        if self.muted:
            return
        if self.renewed:
            self.renewed, self._since = False, time.thread_time()
        limit_ms = self._config.init_timeout_ms if self.starting else self._config.step_cpu_ms
        if time.thread_time() - self._since > limit_ms / 1000:
            self._ring()
        # Python cannot make a traceback once it has no memory at all, so do not wait for that.
        is_near = not self.has_room(_NEAR_LIMIT_BYTES)
        was_over, self._was_over_memory = self._was_over_memory, is_near and not self.has_room(0)
        if is_near and not self._was_over_memory:
            signal.setitimer(signal.ITIMER_REAL, NEAR_LIMIT_PERIOD_S)
        elif is_near and not was_over and not isinstance(sys.exception(), MemoryError):
            raise MemoryError(memory_error(self._config))

    def _out_of_wall_time(self, signum: int, frame: FrameType | None) -> None:
        """The watchdog sends this signal, because only the host knows how long it made us wait."""
        if self.starting and not self.muted and not self._rang:
            self._ring()

    def _ring(self) -> None:
        self._since, self._rang = time.thread_time(), True  # leave time to report it
        raise TimeLimitExceeded((init_error if self.starting else cpu_error)(self._config))

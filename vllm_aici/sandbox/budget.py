"""The rules of the time and memory limits, and the guest's own gentle enforcement of them.

The host's watchdog has the last word, but it can only kill. Shortly before it would, a guest
interrupts itself with an exception, which gives the user a traceback.
"""

import signal
import time
from types import FrameType

from vllm_aici import protocol
from vllm_aici.config import Config, flag

# Neither these calls nor their replies are progress, so they do not renew a budget.
QUERIES = frozenset({protocol.ReadVar, protocol.WriteVar, protocol.ListSequences})
QUERY_REPLIES = frozenset(
    {protocol.Variable, protocol.Written, protocol.Sequences, protocol.Refused}
)
CALLS = frozenset(protocol.Call.__args__)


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


def tick_s(config: Config) -> float:
    """How often the watchdog looks at the clocks."""
    return min(max(min(config.step_cpu_ms, config.init_timeout_ms) / 10, 10), 100) / 1000


class TimeLimitExceeded(BaseException):
    """Not an `Exception`, so that a controller's `except Exception` does not hide it."""


class Alarm:
    """Raises in a guest that has used up its CPU time. Renewing it takes no system call."""

    def __init__(self, config: Config) -> None:
        self.starting = True
        self.renewed = False
        self.muted = False  # an exception now could leave half a frame on the stream
        self._config = config
        self._since = 0.0
        self._rang = False

    def start(self) -> None:
        if hasattr(signal, "setitimer"):  # not on Windows
            self._since = time.process_time()
            signal.signal(signal.SIGPROF, self._check)
            signal.signal(signal.SIGALRM, self._out_of_wall_time)
            period = tick_s(self._config) / 4
            signal.setitimer(signal.ITIMER_PROF, period, period)

    def stop(self) -> None:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _check(self, signum: int, frame: FrameType | None) -> None:
        now = time.process_time()
        if self.renewed:
            self.renewed, self._since = False, now
        config = self._config
        limit_ms = config.init_timeout_ms if self.starting else config.step_cpu_ms
        if (now - self._since) * 1000 > limit_ms and not self.muted:
            self._since, self._rang = now, True  # leave time to report it
            raise TimeLimitExceeded(init_error(config) if self.starting else cpu_error(config))

    def _out_of_wall_time(self, signum: int, frame: FrameType | None) -> None:
        """The watchdog sends this signal, because only the host knows how long it made us wait."""
        if self.starting and not self.muted and not self._rang:
            self._since = time.process_time()
            raise TimeLimitExceeded(init_error(self._config))

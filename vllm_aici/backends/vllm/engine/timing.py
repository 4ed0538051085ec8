"""How long a batch waits for controllers, so that a slow one never slows the others."""

import time

# From this step time on, a forward pass on a wrong guess costs more than waiting for every answer.
SLOW_STEP_S = 0.03
# Shorter waits are noise, whatever share of a step they are.
NEGLIGIBLE_S = 0.001
# No wait is longer, however long a step takes and however many answers keep coming.
MAX_WAIT_S = 0.5
# About how long the device stands idle for each controller that it waits for after a draft.
ANSWER_S = 0.0006
# The tokens that a draft must be expected to gain. After it the engine either waits a moment for
# the controller, or the sequence sits out a whole step.
GAIN_FOR_A_WAIT, GAIN_FOR_A_STEP = 0.3, 1.0
# About how long a guest takes to copy itself.
FORK_S = 0.002


class Backoff:
    """One sequence's record. While it is `slow`, it is scheduled only once its answer is in."""

    __slots__ = ("_backoff", "_slow_answers")

    def __init__(self) -> None:
        self._backoff = 0.0
        self._slow_answers = 0

    @property
    def slow(self) -> bool:
        return self._slow_answers > 0

    def on_late(self) -> None:
        # One late answer, such as a grammar's compilation, is soon forgiven. A controller that is
        # always late gets another chance ever more rarely.
        self._backoff = min(4 * self._backoff + 1, 1024)
        self._slow_answers = round(self._backoff)

    def on_question(self) -> None:
        if self._slow_answers:
            self._slow_answers -= 1
        else:
            self._backoff *= 0.9


class PassCost:
    """How many positions take as long as an empty pass: some hundreds on a GPU, and few on a CPU.

    It fits a line to the time and the positions of recent steps that only decode. A prompt's
    positions have no logits, and on a CPU they cost a fraction of what a draft's do.
    """

    _LEAST, _MOST, _MEMORY = 4.0, 256.0, 0.998

    def __init__(self) -> None:
        self.positions = 16.0
        self._sums = [0.0] * 5

    def add(self, positions: int, seconds: float) -> None:
        terms = 1, positions, seconds, positions * positions, positions * seconds
        self._sums = [self._MEMORY * old + new for old, new in zip(self._sums, terms, strict=True)]
        count, *sums = self._sums
        x, y, xx, xy = (each / count for each in sums)
        if count > 8 and (variance := xx - x * x) > 16:
            slope = max(xy - x * y, 1e-12) / variance
            self.positions = min(max(y / slope - x, self._LEAST), self._MOST)


class StepClock:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.step_s = 1.0  # a running average
        self.pass_cost = PassCost()
        self._last_end = 0.0

    def on_step_end(self, scheduled_at: float) -> float:
        """Return how long the step took. Steps in flight together don't count each other's time."""
        now = time.monotonic()
        duration = now - max(scheduled_at, self._last_end)
        self.step_s = (self.step_s + duration) / 2 if self._last_end else duration
        self._last_end = now
        return duration

    def until_halfway_s(self, scheduled_at: float) -> float:
        """The time left of the first half of a step that is in flight."""
        return max(scheduled_at, self._last_end) + self.step_s / 2 - time.monotonic()

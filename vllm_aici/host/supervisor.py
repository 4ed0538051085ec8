"""Connects runs to their guests: admits runs, carries messages and times asks."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from vllm_aici.config import flag
from vllm_aici.core.actions import End, Restart, Split, Tell, TellOperator, TimeAsk
from vllm_aici.core.context import Context
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Sequence
from vllm_aici.errors import Refusal
from vllm_aici.host.backend import Birth
from vllm_aici.protocol import Forked, Sample, Start
from vllm_aici.sandbox.base import Guest, Pool

logger = logging.getLogger(__name__)

MAX_WARNINGS_KEPT = 256


class Supervisor:
    """Not thread-safe. `wake` is called from other threads when `pump` has something to do."""

    def __init__(self, context: Context, pool: Pool, wake: Callable[[], None]) -> None:
        self.context = context
        self.pool = pool
        self.births: list[Birth] = []
        self.changed: dict[Run, None] = {}  # runs with something to report, in order
        self.queue: deque[Run] = deque()
        self._wake = wake
        self._guests: dict[Sequence, Guest] = {}
        self._owners: dict[Guest, tuple[Run, Sequence]] = {}
        self._timers: dict[Sequence, threading.Timer] = {}
        self._expired: deque[tuple[Run, int]] = deque()
        self._held_since: dict[Run, float] = {}  # the runs of presets that hold text back
        self._warned: deque[tuple[str, str]] = deque(maxlen=MAX_WARNINGS_KEPT)

    def submit(self, run: Run) -> None:
        limit = self.context.config.max_sequences
        if not run.spec.patient and self._num_queued >= limit:
            raise Refusal(f"{limit} runs already wait for a sandbox ({flag('max_sequences')})", 429)
        self.queue.append(run)
        self.changed[run] = None

    @property
    def can_admit(self) -> bool:
        return bool(self.queue) and self.context.admission.room_for_runs > 0

    @property
    def _num_queued(self) -> int:
        """Not counting those that the next `admit` will start."""
        return len(self.queue) - self.context.admission.room_for_runs

    def gauges(self) -> dict[str, int]:
        admission = self.context.admission
        return {
            "live_sequences": admission.live,
            "waiting_runs": admission.waiting_runs,
            "queued_runs": len(self.queue),
            "queued_forks": len(admission.forks),
        }

    def admit(self) -> None:
        while self.can_admit:
            run = self.queue.popleft()
            self._start(run, run.sequences[0])
            run.start()
            self.act(run)

    def _start(self, run: Run, sequence: Sequence) -> None:
        if (program := run.spec.program) is not None:
            spec, prompt = run.spec, sequence.context[sequence.pad :].tobytes()
            start = Start(
                program, spec.arg, prompt, run.request, spec.chat, spec.stack, is_reply=spec.reply
            )
            self._adopt(self.pool.spawn(start), run, sequence)
        self.births.append(Birth(run, None, [sequence], sequence.context))

    def abort(self, run: Run, error: str = "") -> None:
        """Every run comes by here at last, and so its counts reach the metrics."""
        if run in self.queue:
            self.queue.remove(run)
        run.abort(error)
        self.act(run)
        self._time_hold(run, False)
        self.context.counts.update(run.tally.take(run.usage))

    def answer(self, run: Run, ask_id: int, json: bytes | None) -> bool:
        # A timer may fire just before its run ends, and nobody expects a report from it then.
        if was_open := run.on_answer(ask_id, json):
            self.act(run)
        return was_open

    def pump(self, timeout_s: float = 0) -> None:
        while self._expired:
            self.answer(*self._expired.popleft(), None)
        for guest, message in self.pool.poll(timeout_s):
            if owner := self._owners.get(guest):
                run, sequence = owner
                if run.spec.stack.private and type(message) is Sample:
                    holds = message.hold is not None and message.hold < len(sequence)
                    self._time_hold(run, holds or len(run.live) > 1)
                try:
                    run.on_message(sequence, message)
                except Exception:
                    # Our bug, but a controller reached it, and that must not stop the engine.
                    logger.exception("Failed to handle a controller's %s", type(message).__name__)
                    run.abort("internal error; see the server's log")
                self.act(run)

    def act(self, run: Run) -> None:
        """Carry out what `run` asks for. Call it after anything that may change a run."""
        self._carry_out(run)
        while sequence := self.context.admission.next_fork():
            run, _ = self._owners[self._guests[sequence]]
            run.on_room(sequence)
            self._carry_out(run)

    def _carry_out(self, run: Run) -> None:
        self.changed[run] = None
        if not run.actions:
            return
        actions, run.actions = run.actions, []
        for action in actions:
            match action:
                case Tell():  # once for every token, and binding its fields here would be slow
                    self._cancel_timer(action.sequence)
                    self._guests[action.sequence].send(action.message)
                case Split([parent, *children] as group):
                    ids = [sequence.id for sequence in group]
                    guests = self._guests[parent].fork([Forked(i, ids) for i in ids])
                    for guest, child in zip(guests[-len(children) :], children, strict=True):
                        self._adopt(guest, run, child)
                    self.births.append(Birth(run, parent, children, parent.context[:]))
                case End(sequence):
                    self._cancel_timer(sequence)
                    if ended := self._guests.pop(sequence, None):
                        del self._owners[ended]
                        ended.kill()
                case TimeAsk(sequence, ask_id):
                    self._time_ask(run, sequence, ask_id)
                case Restart(sequence):
                    if sequence.finish_reason is None:
                        self._start(run, sequence)
                case TellOperator(verb, text):
                    self._tell_operator(run, verb, text)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        self.pool.close()

    def _time_hold(self, run: Run, holds: bool) -> None:
        if holds:
            self._held_since.setdefault(run, time.monotonic())
        elif (since := self._held_since.pop(run, None)) is not None:
            run.tally.add("held_micros", round((time.monotonic() - since) * 1e6))

    def _tell_operator(self, run: Run, verb: str, text: str) -> None:
        preset = run.spec.stack.preset
        if verb == "warns":  # most warnings come again in every run
            if (preset, text) in self._warned:
                return
            self._warned.append((preset, text))
        # The text and the id may be a client's, so no line of them can pass for the log's own.
        lines = text.removesuffix("\n").split("\n")
        body = "\n  ".join(line if line.isprintable() else repr(line) for line in lines)
        level = logging.INFO if verb == "prints" else logging.WARNING
        request_id = (run.spec.run_id or run.spec.request_id)[:200]
        logger.log(level, "The preset %s %s in request %r:\n  %s", preset, verb, request_id, body)

    def _adopt(self, guest: Guest, run: Run, sequence: Sequence) -> None:
        self._guests[sequence] = guest
        self._owners[guest] = run, sequence

    def _time_ask(self, run: Run, sequence: Sequence, ask_id: int) -> None:
        timer = threading.Timer(self.context.config.ask_timeout_s, self._expire, (run, ask_id))
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:
            run.fail(sequence, "the server is out of threads, and cannot wait for an answer", 500)
            self._carry_out(run)
        else:
            self._timers[sequence] = timer

    def _expire(self, run: Run, ask_id: int) -> None:
        self._expired.append((run, ask_id))
        self._wake()

    def _cancel_timer(self, sequence: Sequence) -> None:
        if timer := self._timers.pop(sequence, None):
            timer.cancel()

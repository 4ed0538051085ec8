"""The state of the running sequence. Every change to its tokens goes through here.

A process runs one sequence, and a fork copies the process, so this state is a global. A shared
worker swaps it between turns.
"""

import contextlib
import heapq
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from enum import Enum
from types import coroutine
from typing import Any, NamedTuple

from msgspec import structs

from vllm_aici.controller import callbacks
from vllm_aici.controller.link import Link
from vllm_aici.controller.programs import Programs
from vllm_aici.errors import ControllerError
from vllm_aici.generation.instruction import Ban, Source
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Lease, Sample, Sampled, Sampling, Splice, Step


class Cancelled(BaseException):
    """Unwinds a program that called `cancel`."""


class Signal(Enum):
    """What a program yields to its driver. All other waiting is done in blocking calls."""

    NEED_PROMPT = "need prompt"
    STOP = "stop"


class Position:
    """A place in the sequence: `lead` bytes past the first `ptr` tokens."""

    ptr: int
    lead: bytes


@dataclass(eq=False)
class BanScope:
    ban: Ban
    on_rewind: Callable[[int], object] | None
    depth: int = 0  # the entry of the stack that opened it
    start: int = 0  # a position
    rewinds: int = 0

    def count(self, rewinds: int, link: Link) -> None:
        self.rewinds += rewinds
        if self.on_rewind:
            inner, link.depth = link.depth, self.depth  # it may set its own entry's result
            try:
                self.on_rewind(self.rewinds)
            finally:
                link.depth = inner


class Generated(NamedTuple):
    """A generation under a grammar that has fields."""

    source: Source
    lead: bytes
    tokens: list[int]
    logprobs: dict[int, float] | None  # of those that were sampled, by index


@dataclass(eq=False)
class Watcher:
    interval: int
    call: Callable[[], None]
    seen: int = 0  # tokens sampled since it was last called


class Session:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.vocabulary = link.vocabulary
        # AICI's programs start before the prompt arrives, and see no tokens until then.
        self.prompt = list(link.tokens)
        self.tokens = link.tokens
        self.tokens.clear()
        self.started = False
        self.main: Callable[[], None] | None = None  # set by `start` or `register`
        self.loading = True  # the top level of the entry that runs now is not through
        self.cancelled = False
        self.cut_short = False  # `rest` ran out of tokens
        self.log_level = 1
        self.fork_group = [link.seq_id]
        self.last_stop: Stop | None = None
        self.last_structured: Generated | None = None
        self.result_type: object = None  # a typed program's
        self.bans: list[BanScope] = []
        self.watchers: list[Watcher] = []
        self.lineage: int | None = None  # tells the forks of `resample` apart
        self.healed: list[int] = []  # removed by `heal`, and not yet spelled again

        self.sampling = self.sent_sampling = Sampling()
        self.programs = Programs(self.vocabulary.size, self.update_sampling)
        self.steps: list[tuple[int, Step]] = []  # by position, of tokens that still stand
        self.tracked_from = 0  # no token from here on was sampled without its log probability
        self.last_step: Step | None = None

        self._labels: list[tuple[int, int, weakref.ref[Position]]] = []  # a heap, by position
        self._serial = itertools.count()
        self.settled = 0  # the host may have streamed this many tokens
        self._committed = 0
        self._keeps_tail = False

    def begin(self) -> None:
        self.loading = False
        if not self.started:
            self.started = True
            self.tokens += self.prompt

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Give the next entry of the stack what belongs to one entry alone."""
        outer = self.main, self.log_level, self.sampling
        self.main, self.log_level = None, 1
        self.link.depth += 1
        try:
            with self.programs.nested():
                yield
        finally:
            self.link.leave_entry()
            self.main, self.log_level, self.sampling = outer
            self.loading = False

    def leave_to_callbacks(self) -> None:
        """The entry that runs now will use the link directly, past all that is in scope here."""
        link = self.link
        if link.depth and (self.bans or self.sampling != Sampling()):
            raise ControllerError(
                "it takes each step by itself, so outer bans and sampling cannot reach it"
            )
        self.undo_heal()

    def splice(self, backtrack: int, tokens: list[int], heal: bool = False) -> None:
        if backtrack or tokens:
            callbacks.apply_splice(self.link, Splice(backtrack, tokens, heal=heal))
        if backtrack:
            self._forget_from(len(self.tokens) - len(tokens))

    def undo_heal(self) -> None:
        if self.healed:
            healed, self.healed = self.healed, []
            self.splice(0, healed)

    def sample(
        self,
        mask: bytes | None,
        splices: list[Splice] | None = None,
        hold: int | None = None,
        edit_likely: bool = False,
    ) -> Sampled:
        return self.send_sample(Sample(mask, splices or [], hold=hold, edit_likely=edit_likely))

    def send_sample(self, sample: Sample) -> Sampled:
        """Its `sampling`, if any, is for this call alone. Its `hold` adds to the labels'."""
        if self.watchers:
            sample = structs.replace(sample, lease=self._watch(sample.lease), then=[])
        sampling, lease, hold = sample.sampling or self.sampling, sample.lease, sample.hold
        # A change costs the host a check, so an equal value is not sent again.
        changed = sampling is not self.sent_sampling and sampling != self.sent_sampling
        held = self.held_from()
        if hold is None or (held is not None and held < hold):
            hold = held
        position = len(self.tokens)
        sampled = self.link.sample(
            structs.replace(
                sample,
                mask=None if sample.mask is self.vocabulary.valid_mask else sample.mask,
                sampling=sampling if changed else None,
                hold=hold,
                micros=self.link.take_micros(),
            )
        )
        self.sent_sampling = sampling
        for watcher in self.watchers:
            watcher.seen += len(sampled.tokens) if lease else 1
        if hold is None:
            hold = position if lease is None else len(self.tokens) - 1
        self.settled = max(self.settled, hold)
        steps = [_as_asked(step, sampling) for step in sampled.steps] if sampling.track else []
        self.last_step = steps[-1] if steps else None
        if sampled.backtrack or (sampled.tokens[:1] != [sampled.sampled] and lease is None):
            self._forget_from(position - sampled.backtrack)  # a splice replaced the token
        elif sampling.track:
            self.steps += enumerate(steps, position)
        else:
            self.tracked_from = len(self.tokens)
        return sampled

    def _watch(self, lease: Lease | None) -> Lease | None:
        """Call the watchers that are due, and end `lease` where the next one will be."""
        for watcher in self.watchers[:]:
            if watcher.seen >= watcher.interval:
                watcher.seen = 0
                watcher.call()
        due = min(watcher.interval - watcher.seen for watcher in self.watchers)
        return lease and structs.replace(lease, max_tokens=min(lease.max_tokens, due))

    def update_sampling(self, **changes: Any) -> None:
        self.sampling = structs.replace(self.sampling, **changes)

    def tokens_left(self) -> int:
        used = len(self.tokens) - len(self.prompt) if self.started else 0
        return max(0, self.link.request.max_tokens - used)

    def add_label(self, label: Position) -> None:
        """Hold back the text after a label for as long as the program references it."""
        if len(self._labels) > 64 and self._labels[-1][2]() is None:
            self._labels.pop()  # keeps the heap small when labels come and go under an old one
        heapq.heappush(self._labels, (label.ptr, next(self._serial), weakref.ref(label)))

    def live_labels(self) -> list[Position]:
        return [label for _, _, ref in self._labels if (label := ref()) is not None]

    def commit(self, keep: int) -> None:
        self._committed = max(self._committed, len(self.tokens) - keep)
        self._keeps_tail = keep > 0

    def hold_from(self, position: int) -> None:
        self._committed, self._keeps_tail = position, True

    def held_from(self) -> int | None:
        if self._keeps_tail:
            return self._committed
        labels = self._labels
        while labels and labels[0][2]() is None:
            heapq.heappop(labels)
        return min(max(labels[0][0], self._committed), len(self.tokens)) if labels else None

    def _forget_from(self, position: int) -> None:
        self.cut_short = False
        self.settled = min(self.settled, position)
        self._committed = min(self._committed, position)
        for scope in self.bans:
            scope.start = min(scope.start, position)
        self.tracked_from = min(self.tracked_from, position)
        while self.steps and self.steps[-1][0] >= position:
            self.steps.pop()


def _as_asked(step: Step, sampling: Sampling) -> Step:
    """The client may have asked for more."""
    if len(step.top) <= sampling.top and (sampling.entropy or step.entropy is None):
        return step
    entropy = step.entropy if sampling.entropy else None
    return structs.replace(step, entropy=entropy, top=step.top[: sampling.top])


_session: Session | None = None


def open_session(link: Link) -> Session:
    global _session
    _session = Session(link)
    return _session


def swap_session(session: Session | None) -> Session | None:
    """Return the one that it replaces."""
    global _session
    _session, previous = session, _session
    return previous


def current() -> Session:
    if _session is None:
        raise RuntimeError(
            "pyaici.server works only inside a running controller: "
            "use `aici run FILE`, `aici run --local FILE` or pyaici.testing.run"
        )
    if _session.cancelled:
        raise Cancelled  # the program caught the first one
    return _session


@coroutine
def ready() -> Generator[Signal, None, Session]:
    """The session, once the prompt has arrived. Every awaitable begins with this."""
    session = current()
    if session.loading:
        yield Signal.NEED_PROMPT
    return session


def is_server_side() -> bool:
    """Whether this code runs as a controller."""
    return _session is not None


def logs_steps() -> bool:
    return current().log_level >= 1

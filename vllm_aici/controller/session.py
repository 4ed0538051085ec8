"""The jail's one copy of the sequence. Every splice and sample of every language goes through it.

There are three ways to change the tokens, and the rules that are in force apply to all of them:

- `splice` forces a program's own text. It fails if an outer entry of the stack bans that text.
- `sample` draws one token under a program's own mask, and draws again if a ban objects.
- `run` drives a generation machine, which is given the bans and goes back where one objects.

Each draw is made with the sampling in force, and holds back the text after any live label, and
whatever a watch has yet to see.

A process runs one sequence, and a fork copies the process, so the session is a global. A shared
worker swaps it between turns.
"""

import contextlib
import heapq
import inspect
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from types import coroutine
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, structs

from vllm_aici import protocol
from vllm_aici.controller.ban_scope import BanScope
from vllm_aici.controller.link import Link
from vllm_aici.controller.packed import PackedTokens
from vllm_aici.controller.programs import Programs
from vllm_aici.errors import ControllerError
from vllm_aici.generation.bans import BanCheck
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Lease, Sample, Sampled, Sampling, Splice, Step
from vllm_aici.protocol.given import Given


class Cancelled(BaseException):
    """Unwinds a program that called `cancel`."""


class Signal(Enum):
    """What a program yields to its driver. All other waiting is done in blocking calls."""

    NEED_PROMPT = "need prompt"
    STOP = "stop"


@dataclass(eq=False)
class Position:
    """A place in the sequence: `lead` bytes past the first `ptr` tokens."""

    ptr: int
    lead: bytes = b""


class Generated(NamedTuple):
    """A generation under a grammar that has fields."""

    source: Source
    lead: bytes
    tokens: list[int]
    logprobs: dict[int, float] | None  # of those that were sampled, by index


@dataclass(eq=False)
class Periodic:
    """A callback of `every`."""

    interval: int
    call: Callable[[], object]
    depth: int = 0  # the entry of the stack that it belongs to
    seen: int = 0  # tokens sampled since it was last called


class Machine(Protocol):
    """What `run` drives: a `Generation`, or DeclCtrl's wrapper around one."""

    @property
    def bans(self) -> Sequence[BanCheck]: ...

    @property
    def stop(self) -> Stop | None: ...

    def next(self) -> Splice | Sample | Stop: ...

    def take(self, sampled: Sampled) -> None: ...


class Watcher(Protocol):
    """What the session needs of a `watching.Watch`."""

    def restrain(self, sample: Sample) -> Sample: ...

    def forget_from(self, position: int) -> None: ...

    def hold_all_from(self, position: int) -> None: ...

    def look(self, watched: Any, stop: Stop | None = None, ends: bool = False) -> bool: ...


class Change(Struct, frozen=True, array_like=True):
    """What a generation did to a session, so that another session can take it over."""

    tokens: list[int]
    steps: list[tuple[int, Step]]
    last_step: Step | None
    tracked_from: int
    settled: int
    sent_sampling: Sampling


class Session:
    def __init__(self, link: Link, prompt: bytes) -> None:
        self.link = link
        self.vocabulary = link.vocabulary
        self.prompt: PackedTokens | list[int] = PackedTokens(prompt)
        # AICI's programs start before the prompt arrives, and see no tokens until `begin`.
        self.tokens: PackedTokens | list[int] = PackedTokens()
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
        self.prediction = protocol.Predict()  # of the innermost `draft`
        self.periodics: list[Periodic] = []
        self.watches: list[Watcher] = []
        self.is_repairing = False  # a watch's `Retry` is writing under its constraint
        self._is_calling_back = False
        self.conversation: Any = None  # what `conversation()` has fetched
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
        self._given = Given()

    def begin(self) -> None:
        """Let the entry that runs now see the prompt."""
        self.loading = False
        if not self.started:
            self.started = True
            self.tokens.extend(self.prompt)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Give the next entry of the stack what belongs to one entry alone."""
        outer = self.main, self.log_level, self.sampling
        self.main, self.log_level = None, 1
        for scope in self.bans:
            if scope.depth == self.link.depth:
                scope.hand_over_at(len(self.tokens), self.lead)
        self.link.depth += 1
        try:
            with self.programs.nested():
                yield
        finally:
            self.link.leave_entry()
            self.main, self.log_level, self.sampling = outer
            self.loading = False

    def update_sampling(self, **changes: Any) -> None:
        self.sampling = structs.replace(self.sampling, **changes)

    @property
    def end(self) -> int:
        """The position of the next token, also while the program cannot see the prompt yet."""
        return len(self.tokens if self.started else self.prompt)

    @property
    def lead(self) -> bytes:
        """The bytes that `heal` has removed, and that whatever comes next spells first."""
        return self.vocabulary.detokenize(self.healed)

    def tokens_left(self) -> int:
        used = self._used() if self.started else 0
        return max(0, self.link.request.max_tokens - used)

    def _fitting(self, splice: Splice) -> list[int]:
        """Those of its tokens that the request's limit has room for."""
        room = None if splice.is_prompt else self.tokens_left() + splice.backtrack
        return splice.ff_tokens[:room]

    def _used(self) -> int:
        return len(self.tokens) - len(self.prompt) - self._given.total

    def call_back(self, depth: int, callback: Callable[[], object]) -> object:
        """Call an entry's callback, which may be async, in the middle of a generation."""
        outer, self._is_calling_back = self._is_calling_back, True
        try:
            with self.link.calling_back(depth):
                if not inspect.iscoroutine(result := callback()):
                    return result
                try:
                    result.send(None)
                except StopIteration as done:
                    return done.value
                # Once the prompt is there, nothing suspends a coroutine but the end of its fork.
                raise RuntimeError("a callback ends its fork with cancel()")
        finally:
            self._is_calling_back = outer

    # Changing the tokens.

    def set_prompt(self, prompt: list[int]) -> None:
        """The host allows this only before the first step."""
        self.link.notify(protocol.SetPrompt(prompt))
        self.tokens[:] = self.prompt = prompt
        for scope in self.bans:
            scope.open_at(len(prompt))
            scope.hand_over_at(len(prompt))

    def splice(self, backtrack: int, tokens: list[int]) -> None:
        if backtrack > len(self.tokens):
            raise ValueError(f"cannot backtrack {backtrack} of {len(self.tokens)} tokens")
        self._check_outer_bans(Splice(backtrack, tokens))
        if backtrack or tokens:
            self._send_splice(Splice(backtrack, tokens))
        for scope in self._outer_bans():
            scope.cleared = len(self.tokens)

    def add_prompt(self, tokens: list[int]) -> None:
        """Force text that is no part of the answer."""
        splice = Splice(0, tokens, is_prompt=not self.link.is_reply)
        self._check_outer_bans(splice)
        self._send_splice(splice)

    def sample(
        self,
        mask: bytes | None,
        splices: list[Splice] | None = None,
        hold: int | None = None,
        edit_likely: bool = False,
    ) -> Sampled:
        """Draw one token, and apply the first of `splices` that matches it."""
        if not (self.bans or (self.watches and splices)):
            sample = Sample(mask, splices or [], hold=hold, edit_likely=edit_likely)
            return self._send_sample(sample, self.sampling)
        # The host cannot apply the splice: the token must first pass the bans, and the watches
        # must see the text before a splice runs into the request's limit.
        mask = mask or self.vocabulary.valid_mask
        one_token = self.instruct(Generate(mask=mask, max_tokens=1, looks_ahead=False))
        self.run(Generation(self.vocabulary, one_token), one_token)
        token = self.tokens[-1]
        splice = protocol.splice_for(token, splices or []) or Splice(0, [])
        self.splice(splice.backtrack, splice.ff_tokens)
        kept = [] if splice.backtrack else [token]
        return Sampled(max(0, splice.backtrack - 1), kept + splice.ff_tokens, token)

    def instruct(self, instruction: Generate, start: int | None = None) -> Generate:
        """Add the bans and sampling in force, for a generation that begins now or at `start`."""
        start = len(self.tokens) if start is None else start
        lead = self.lead
        return structs.replace(
            instruction,
            lead=lead,
            start=start,
            room=self.tokens_left() + len(self.tokens) - start,
            sampling=self.sampling,
            bans=tuple(scope.ban_at(self.spell, start, lead) for scope in self.bans),
        )

    def run(self, machine: Machine, instruction: Generate) -> None:
        """Pass messages between the host and a machine that carries out `instruction`."""
        self.healed = []
        while True:
            action = machine.next()
            for scope, check in zip(self.bans, machine.bans, strict=True):
                if check.faults:
                    scope.count(check.faults, self.link)
                    check.faults = 0
            if instruction.followed_by and machine.stop and not isinstance(action, Sample):
                # The machine's bans see only what comes before this text, which is the program's.
                self._check_outer_bans(action if isinstance(action, Splice) else Splice(0, []))
            if isinstance(action, Sample):
                machine.take(self._send_sample(action, instruction.sampling))
            elif isinstance(action, Splice):
                reason = "" if self.link.stack.private else action.reason  # a preset's is secret
                self._send_splice(structs.replace(action, generated=True, reason=reason))
            else:
                return

    def heal(self, count: int) -> None:
        """Remove the last `count` tokens. Whatever comes next spells their bytes again."""
        self.healed = self.tokens[-count:]
        for scope in self.bans:
            scope.heal_from(self.spell, len(self.tokens) - count)
        self._send_splice(Splice(count, [], heal=True))

    def undo_heal(self) -> None:
        if self.healed:
            healed, self.healed = self.healed, []
            self._send_splice(Splice(0, healed))

    def finish(self) -> None:
        """The outermost entry has returned."""
        self.undo_heal()
        if self.cut_short:
            self._send_sample(Sample(at_limit=True), self.sampling)

    def change_since(self, start: int) -> Change:
        state = self.last_step, self.tracked_from, self.settled, self.sent_sampling
        return Change(self.tokens[start:], self.steps_since(start), *state)

    def adopt(self, change: Change) -> None:
        """Catch up with what a shared worker has told the host in this guest's name."""
        self.healed = []
        self.tokens.extend(change.tokens)
        self.steps += change.steps
        self.last_step, self.sent_sampling = change.last_step, change.sent_sampling
        self.tracked_from = max(self.tracked_from, change.tracked_from)
        self.settled = max(self.settled, change.settled)

    def steps_since(self, start: int) -> list[tuple[int, Step]]:
        return [*itertools.takewhile(lambda entry: entry[0] >= start, reversed(self.steps))][::-1]

    # Bans.

    def spell(self, start: int, end: int) -> bytes:
        return self.vocabulary.detokenize(self.tokens[start:end])

    def _outer_bans(self) -> list[BanScope]:
        return [scope for scope in self.bans if scope.depth < self.link.depth]

    def _check_outer_bans(self, splice: Splice) -> None:
        """An entry may force text that it bans itself, but not text that one around it bans."""
        kept = len(self.tokens) - splice.backtrack
        for scope in self._outer_bans():
            forced = self.vocabulary.detokenize(self._fitting(splice))
            if reason := scope.inner_breach(self.spell, kept, forced):
                # The model may have written the text by itself just before it was to be forced.
                if scope.inner_breach(self.spell, len(self.tokens), b""):
                    start = max(scope.inner_start, self.settled)
                    self._send_splice(Splice(len(self.tokens) - start, []))
                owner = self.link.name_of(scope.depth)
                raise ControllerError(f"its own text breaks {reason}, in {owner}")

    # Labels, and what they hold back.

    def add_label(self, label: Position) -> Position:
        """Hold back the text after a label for as long as something references it."""
        if len(self._labels) > 64 and self._labels[-1][2]() is None:
            self._labels.pop()  # keeps the heap small when labels come and go under an old one
        heapq.heappush(self._labels, (label.ptr, next(self._serial), weakref.ref(label)))
        return label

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

    # The only two places that tell the host to change the tokens.

    def _send_splice(self, splice: Splice) -> None:
        self._check_may_change()
        if self.watches and (fitting := self._fitting(splice)) != splice.ff_tokens:
            self._send_splice(structs.replace(splice, ff_tokens=fitting))
            self._show_last_text()
            splice = Splice(0, splice.ff_tokens[len(fitting) :])
        self.link.notify(splice)
        kept = len(self.tokens) - splice.backtrack
        self.tokens[kept:] = splice.ff_tokens
        if splice.backtrack:
            self._forget_from(kept)
        if splice.is_prompt:
            self._given = self._given.after(kept, len(splice.ff_tokens))
        if splice.ff_tokens and self._used() > self.link.request.max_tokens:
            # A splice gets no reply, so a program that only forces text would never see its end.
            self.link.call(protocol.Idle(), protocol.Resumed)

    def _send_sample(self, sample: Sample, asked: Sampling) -> Sampled:
        """`asked` is the program's sampling. A machine may change it for one `Sample`."""
        self._check_may_change()
        if self.watches and not (sample.private or self.tokens_left()):
            self._show_last_text()
        for watch in reversed(self.watches):
            sample = watch.restrain(sample)
        if self.periodics:
            lease = self._call_periodics(sample.lease)
            sample = structs.replace(sample, lease=lease, then=[], continues=False)
        sampling, position = sample.sampling or asked, len(self.tokens)
        # A change costs the host a check, so an equal value is not sent again.
        changed = sampling is not self.sent_sampling and sampling != self.sent_sampling
        hold, held = sample.hold, self.held_from()
        if hold is None or (held is not None and held < hold):
            hold = held
        sample = structs.replace(
            sample,
            mask=None if sample.mask is self.vocabulary.valid_mask else sample.mask,
            sampling=sampling if changed else None,
            hold=hold,
            micros=self.link.take_micros(),
        )
        sampled = self.link.call(sample, Sampled)
        self.tokens[position - sampled.backtrack :] = sampled.tokens
        self.sent_sampling = sampling
        for periodic in self.periodics:
            periodic.seen += len(sampled.tokens) if sample.lease else 1
        if hold is None:
            hold = len(self.tokens) - 1 if sample.lease and not sampled.retold else position
        self.settled = max(self.settled, hold)
        steps = [_as_asked(step, asked) for step in sampled.steps] if asked.track else []
        self.last_step = steps[-1] if steps else None
        if sample.splices and (sampled.backtrack or sampled.tokens[:1] != [sampled.sampled]):
            self._forget_from(position - sampled.backtrack)  # a splice replaced the token
        elif asked.track:
            self.steps += enumerate(steps, position)
        else:
            self.tracked_from = len(self.tokens)
        return sampled

    def _show_last_text(self) -> None:
        """The request's limit is about to end the fork, which releases all that is held back."""
        for watch in reversed(self.watches):
            watch.look(None, Stop("max_tokens", False), ends=True)

    def _check_may_change(self) -> None:
        if self._is_calling_back:
            raise RuntimeError("a callback of every() or watch() may not change the tokens")

    def _call_periodics(self, lease: Lease | None) -> Lease | None:
        """Call those that are due, and end `lease` where the next one will be."""
        for periodic in self.periodics[:]:
            if periodic.seen >= periodic.interval:
                periodic.seen = 0
                self.call_back(periodic.depth, periodic.call)
        due = min(periodic.interval - periodic.seen for periodic in self.periodics)
        return lease and structs.replace(lease, max_tokens=min(lease.max_tokens, due))

    def _forget_from(self, position: int) -> None:
        """The tokens from `position` on were removed."""
        self.cut_short = False
        self._given = self._given.after(position, 0)
        for watch in self.watches:
            watch.forget_from(position)
        self.settled = min(self.settled, position)
        self._committed = min(self._committed, position)
        for scope in self.bans:
            scope.forget_from(position)
        self.tracked_from = min(self.tracked_from, position)
        while self.steps and self.steps[-1][0] >= position:
            self.steps.pop()


def _as_asked(step: Step, asked: Sampling) -> Step:
    """Leave out what only the client or the machine wanted to see."""
    if len(step.top) <= asked.top and (asked.entropy or step.entropy is None):
        return step
    entropy = step.entropy if asked.entropy else None
    return structs.replace(step, entropy=entropy, top=step.top[: asked.top])


_session: Session | None = None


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
    """Whether to print what is forced and generated. A preset's log must not get users' text."""
    return current().log_level >= 1 and not current().link.private

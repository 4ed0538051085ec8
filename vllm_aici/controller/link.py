"""A guest's connection to its host, and its place in the stack. It knows no tokens."""

import builtins
import contextlib
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from vllm_aici import protocol
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Call, GuestMessage, HostMessage, Notice, Start
from vllm_aici.vocabulary import Vocabulary

Reply = TypeVar("Reply")


class Channel(Protocol):
    def send(self, message: GuestMessage) -> None:
        """Queue a message."""

    def flush(self) -> None:
        """Write what is queued."""

    def receive(self) -> HostMessage:
        """Flush, then wait for a message. After a granted `Fork` it returns once in each fork."""


def _no_runtime() -> None:
    raise RuntimeError("no runtime serves this link, so it cannot run a stack")


class Link:
    def __init__(self, channel: Channel, vocabulary: Vocabulary, start: Start) -> None:
        self.channel = channel
        self.vocabulary = vocabulary
        self.stack = start.stack
        self.entries = [protocol.Entry(start.program, start.arg), *start.stack.inner]
        self.depth = 0  # the entry that runs now
        self.reached = 0  # the deepest that has begun; past the last once the reply has
        self.fast_forward = False  # whether to splice in what the request's own format forces
        self._fork_depths: set[int] = set()  # the entries that have forked
        self.unfit = ""  # why this fork's text cannot be the reply
        self.failed_entry = 0  # the innermost that has raised
        self.private_error = ""  # why a preset's entry failed
        self.run_entry: Callable[[], None] = _no_runtime  # runs the entry at `depth`
        self.request = start.request
        self.chat = start.chat
        self.seq_id = 0
        self.shipped_files: set[str] = set()  # a typed program's, for tracebacks
        self.is_reply = start.is_reply
        self.may_delegate = start.may_delegate
        self._cpu_ns = time.thread_time_ns()

    @property
    def arg(self) -> str:
        return self.entries[self.depth].arg

    @property
    def private(self) -> bool:
        """Whether the entry that runs now is a preset's, which the client must learn nothing of."""
        return self.depth < self.stack.private

    def name_of(self, depth: int) -> str:
        return self.stack.name_of(self.entries[0].program, depth)

    def for_operator(self, text: str) -> str:
        """Under the running entry's own name, which a preset keeps from the client."""
        lead = f"{self.entries[self.depth].program.name}: "
        return lead + text.removeprefix(lead)

    def outer_names(self) -> str:
        return ", ".join(dict.fromkeys(map(self.name_of, range(self.depth))))

    def check_forks_are_its_own(self) -> None:
        """Before a call that reaches every fork of the run."""
        if len(self._fork_depths) > 1:
            raise ControllerError(
                "it cannot compare its forks, as an outer controller has some too"
            )

    def names(self, depth: int = 0) -> list[str]:
        return self.stack.names(self.entries[0].program, depth)

    @contextlib.contextmanager
    def calling_back(self, depth: int) -> Iterator[None]:
        """Run a callback of the entry at `depth` as that entry, while an inner one runs."""
        inner, self.depth = self.depth, depth
        try:
            yield
        except Exception:
            if self.private:  # it passes through inner entries, which would take the blame
                self.private_error = self.for_operator(traceback.format_exc())
            raise
        finally:
            self.depth = inner

    def leave_entry(self) -> None:
        self._fork_depths.discard(self.depth)
        self.depth -= 1

    def notify(self, notice: Notice) -> None:
        self.channel.send(notice)

    def warn(self, text: str, about_request: bool = False) -> None:
        if private := self.private and not about_request:
            text = self.for_operator(text)
        self.notify(protocol.Warn(text[:1000].encode(errors="backslashreplace").decode(), private))

    def call(self, call: Call, reply_type: type[Reply]) -> Reply:
        self.channel.send(call)
        reply = self.channel.receive()
        if isinstance(reply, protocol.Refused):
            raise getattr(builtins, reply.exception)(reply.message)
        assert isinstance(reply, reply_type)
        return reply

    def fork(self, count: int) -> list[int]:
        """Return the ids of the fork group, in each of its members."""
        self._fork_depths.add(self.depth)
        forked = self.call(protocol.Fork(count), protocol.Forked)
        if forked.seq_id != self.seq_id:
            self.seq_id = forked.seq_id
            self.restart_clock()
        return forked.group

    def restart_clock(self) -> None:
        """The CPU time so far was another sequence's."""
        self._cpu_ns = time.thread_time_ns()

    def take_micros(self) -> int:
        """The CPU time used since the last call."""
        before, self._cpu_ns = self._cpu_ns, time.thread_time_ns()
        return (self._cpu_ns - before) // 1000

"""What a guest says: a `Notice` gets no reply, and a `Call` exactly one."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from vllm_aici.protocol.base import MAX_BEAMS, MAX_FORESEEN, MAX_TOP, Count, Message, Name, Token
from vllm_aici.protocol.sampling import Layout, Lease, Sampling

# Notices.


class SetPrompt(Message, frozen=True):
    """Replace the prompt. Only before the first token changes."""

    tokens: list[Token]


class Splice(Message, frozen=True):
    """Remove `backtrack` tokens, then append `ff_tokens`. It takes no forward pass."""

    backtrack: Count
    ff_tokens: list[Token]
    when_sampled: list[Token] = []  # inside `Sample.splices` only; empty matches any token
    heal: bool = False  # what follows will spell the removed bytes again
    generated: bool = False  # it is part of a generation, and no text of the controller's own
    is_prompt: bool = False  # `max_tokens` does not count it, unless it is sent as a linear reply
    reason: Name = ""  # why a check has sent the text back, for the client to see
    # The first token is drawn again under a narrower mask, as if that had held from the start.
    keeps_seed: bool = False


def splice_for(token: int, splices: list[Splice]) -> Splice | None:
    return next((s for s in splices if not s.when_sampled or token in s.when_sampled), None)


class SetResult(Message, frozen=True):
    json: bytes
    entry: Count = 0  # whose it is: the place in the stack


class Warn(Message, frozen=True):
    text: Name
    private: bool = False  # from a preset's entry, so for the operator alone


class CancelOthers(Message, frozen=True):
    pass


class Log(Message, frozen=True):
    text: str
    private: bool = False  # from a preset's entry, so for the operator alone


class Counted(Message, frozen=True):
    """Add to a metric of the server's."""

    name: Name
    n: Count = 1
    entry: Count = 0  # whose it is: the place in the stack


class Predict(Message, frozen=True):
    """What will probably be generated from here on, in place of the last such guess."""

    text: bytes = b""
    copies: bool = False  # spans of the prompt and of the reply so far


class Exit(Message, frozen=True):
    """The last message. The pool makes one up, with `killed`, for a guest that cannot."""

    error: str = ""
    cancelled: bool = False
    micros: Count = 0
    killed: bool = False
    unfit: str = ""  # the error, if this fork turns out to be the reply
    private_error: str = ""  # why a preset's entry failed, which only the operator may read
    # With `killed`: the controller is not to blame. The pool clears it in a guest's own message.
    server_fault: bool = False
    entry: Count = 0  # with `error`: the place in the stack of the innermost entry that raised


# Calls.


class Sample(Message, frozen=True):
    """Draw a token, or a lease's worth. The reply is `Sampled`."""

    mask: bytes | None = None  # `None` allows every token
    # The first that matches the token applies, with the token already appended. Not with a lease.
    splices: Annotated[list[Splice], Meta(max_length=1024)] = []
    sampling: Sampling | None = None  # stays in force until the next one that is not `None`
    lease: Lease | None = None
    # Tokens from this position on may yet be removed. `None`: none of those that stand now, nor
    # those of the lease before its last.
    hold: Count | None = None
    edit_likely: bool = False  # the next message will probably not be another plain `Sample`
    micros: Count = 0  # controller time since it was last reported
    reads_drafts: bool = False  # the reply is to name them, for the next `Sample`'s lease
    # What will probably be forced after the last token. An engine may compute it ahead.
    then: Annotated[list[Token], Meta(max_length=MAX_FORESEEN)] = []
    # Its tokens only show what the model would write, and will be taken back. They may lie up to
    # `MAX_OVERRUN` past the request's limit. Where there is no room at all, the reply has no token.
    private: bool = False
    # The request's tokens ran out, even if some were then taken back. End the fork with `length`.
    at_limit: bool = False
    # The same generation made the last `Sample`, and has only added tokens since. So it would be
    # where it is now if it had been given all of those at once.
    continues: bool = False
    layout: Layout | None = None  # with the first `Sample` of a generation


def foreseen(tokens: Sequence[int]) -> list[int]:
    """For `Sample.then`. A part of the text would be of no use."""
    return list(tokens) if len(tokens) <= MAX_FORESEEN else []


class Idle(Message, frozen=True):
    """Let the other forks take a step. The reply is `Resumed`."""


class Fork(Message, frozen=True):
    """Become `count` sequences. Each gets its own `Forked`."""

    count: Annotated[int, Meta(ge=2, lt=1 << 31)]
    # Where forks are replayed: a checksum of all that the guest has said. The channel fills it in.
    fingerprint: int = 0


class ReadVar(Message, frozen=True):
    """The reply is `Variable`."""

    name: Name


class WriteVar(Message, frozen=True):
    """The reply is `Written`, or `Variable` if `when_version_is` does not match."""

    name: Name
    value: bytes
    op: Literal["Set", "Append"] = "Set"
    when_version_is: Count | None = None


class WaitVars(Message, frozen=True):
    """The reply is `Resumed`, once all are set."""

    names: Annotated[list[Name], Meta(max_length=1024)]


class WaitForks(Message, frozen=True):
    """The reply is `Resumed`, once all have ended."""

    seq_ids: Annotated[list[Count], Meta(max_length=1024)]


class ListSequences(Message, frozen=True):
    """The reply is `Sequences`."""


class Gather(Message, frozen=True):
    """The reply is `Gathered`, once every live fork has sent one."""

    json: bytes


class Ask(Message, frozen=True):
    """The reply is `Answered`."""

    json: bytes


class ReadConversation(Message, frozen=True):
    """The reply is `Answered`, with that field of the request's `Conversation`."""

    field: Literal["messages", "tools", "tool_choice"]


class Score(Message, frozen=True):
    """The reply is `Scores`."""

    continuations: Annotated[list[list[Token]], Meta(max_length=1024)]


class TopLogprobs(Message, frozen=True):
    """The reply is `Likeliest`."""

    k: Annotated[int, Meta(ge=1, le=MAX_TOP)]


class Beams(Message, frozen=True):
    """The reply is `Continuations`."""

    width: Annotated[int, Meta(ge=1, le=MAX_BEAMS)]
    max_tokens: Count
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    mask: bytes | None = None
    sampling: Sampling = Sampling()  # for its bias and its programs


class Delegate(Message, frozen=True):
    """Have a shared worker do a job, and speak for this guest meanwhile.

    The pool answers it, with `Delegated`.
    """

    job: bytes


Notice = SetPrompt | Splice | SetResult | Warn | CancelOthers | Log | Counted | Predict | Exit
Call = (
    Sample
    | Idle
    | Fork
    | ReadVar
    | WriteVar
    | WaitVars
    | WaitForks
    | ListSequences
    | Gather
    | Ask
    | ReadConversation
    | Score
    | TopLogprobs
    | Beams
    | Delegate
)
GuestMessage = Notice | Call

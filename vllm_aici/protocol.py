"""What a guest (one sequence's sandboxed process) and its host say to each other.

The host opens with `Start`. From then on the guest leads. A `Notice` gets no reply; a `Call`
gets exactly one, and the guest sends nothing until it has it. Any call may be `Refused`.

A mask has one bit for each of the model's logits, padded to whole 32-bit words: bit `t % 8` of
byte `t // 8` allows token `t`. Fields named `json` hold encoded JSON.

A guest is not trusted. Decoding checks the types and ranges written here, and `core` checks
whatever depends on the run.
"""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_TEMPERATURE = 2  # vLLM's workers refuse more
MAX_TOP = 1024
MAX_NODES = 256  # of all of a sequence's logit programs together
MAX_OBSERVED = 32
MAX_BEAMS = 128

Token = Annotated[int, Meta(ge=0, lt=1 << 31)]
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Name = Annotated[str, Meta(max_length=4096)]
Language = Literal["python", "javascript", "declctrl", "wasm"]


def mask_bytes(vocab_size: int) -> int:
    return (vocab_size + 31) // 32 * 4


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Value(Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class Message(Struct, frozen=True, array_like=True, gc=False, tag=True):
    pass


class Program(Value, frozen=True):
    """Code to run: inline `source`, or a file of the registry that the host hands over.

    `filename` appears in tracebacks. If it ends in `.zip`, the code is an archive with `main.py`
    or `main.js` at its top.
    """

    language: Language
    filename: str
    source: bytes = b""
    path: str = ""
    builtin: bool = False  # our own code, which may share a process with other runs
    name: str = ""  # what the request called it


class Entry(Value, frozen=True):
    """One controller of a stack."""

    program: Program
    arg: str = ""


class Format(Value, frozen=True):
    """The grammar that a request sets for its reply."""

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    source: str  # JSON text, but for a regex or a grammar
    name: str = "response_format"  # the request's field, for errors
    whitespace: bool | str = True  # between the parts of JSON: any, none, or this regex


class ReplyOptions(Value, frozen=True):
    """What a request asks of its reply, whichever controllers it has."""

    format: Format | None = None
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = []
    logprobs: int | None = None  # how many alternatives to list with each token
    keep_stop: bool = True  # the server itself cuts the reply at a stop string


class Stack(Value, frozen=True):
    """What lies inside a run's outermost controller."""

    inner: list[Entry] = []  # their code is always in `source`
    options: ReplyOptions = ReplyOptions()
    preset: str = ""
    private: int = 0  # this many entries, from the outermost on, are the preset's

    def name_of(self, outermost: Program, depth: int) -> str:
        if depth < self.private:
            return f"the preset {self.preset}"
        program = self.inner[depth - 1].program if depth else outermost
        return program.name or program.filename

    def names(self, outermost: Program | None, depth: int = 0) -> list[str]:
        """For errors: the entries from `depth` on, and then the reply's format."""
        depths = range(depth, 1 + len(self.inner))
        names = [self.name_of(outermost, each) for each in depths] if outermost else []
        return [*dict.fromkeys(names), *([self.options.format.name] if self.options.format else [])]


class RequestInfo(Value, frozen=True):
    """The request's own values."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    cache_salt: str | None = None


class ChatFormat(Value, frozen=True):
    """What the server knows of the request's chat."""

    template_kwargs: bytes = b"{}"  # JSON
    thinks: bool = False  # its reasoning parser expects the reply to begin with thinking
    grammar_thinks: bool = False  # the request's own grammar applies from the reply's first token


class Bias(Value, frozen=True):
    """Added to the logits: packed native int32 ids, and as many float32 values."""

    ids: bytes
    values: bytes


class Node(Value, frozen=True):
    """One operation of a formula. `args` are the places of earlier ones."""

    op: Annotated[str, Meta(max_length=16)]
    args: Annotated[tuple[Count, ...], Meta(max_length=3)] = ()
    size: Count = 0


class Formula(Value, frozen=True):
    """A logit program's shape. Rows that share it are evaluated together."""

    nodes: Annotated[tuple[Node, ...], Meta(max_length=MAX_NODES)]
    output: Count
    observed: Annotated[tuple[Count, ...], Meta(max_length=MAX_OBSERVED)] = ()
    updates: tuple[Count, ...] = ()  # for each state


class Follower(Value, frozen=True):
    """A second context: `prompt`, then the sequence's tokens from `start` on."""

    prompt: Annotated[tuple[Token, ...], Meta(min_length=1)]
    start: Count


class LogitProgram(Value, frozen=True):
    """A formula, and the values that its inputs take in turn."""

    formula: Formula
    floats: bytes = b""  # packed native float32
    ints: bytes = b""  # and int64
    sets: bytes = b""  # masks
    states: tuple[tuple[Count, float], ...] = ()  # a key, and the value to begin with
    followers: tuple[Follower, ...] = ()
    names: tuple[Annotated[str, Meta(max_length=64)], ...] = ()  # of what is observed
    line: Annotated[str, Meta(max_length=200)] = ""

    @property
    def title(self) -> str:
        return f"the logit program at {self.line}"


class Sampling(Value, frozen=True):
    """How tokens are drawn. `None` is the request's value."""

    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    bias: Bias | None = None
    track: bool = False  # give a `Step` for each token, with what the next three ask for
    entropy: bool = False
    top: Annotated[int, Meta(ge=0, le=MAX_TOP)] = 0
    top_of_result: bool = False  # `Step.top` counts what masks, biases and programs changed
    programs: Annotated[tuple[LogitProgram, ...], Meta(max_length=16)] = ()  # outermost first

    @property
    def followers(self) -> list[Follower]:
        return [follower for program in self.programs for follower in program.followers]


class Step(Value, frozen=True):
    """A sampled token, and the model's own probabilities there: before any mask or temperature."""

    token: int
    logprob: float
    log_kept_mass: float = 0.0
    entropy: float | None = None  # in nats
    top: list[tuple[int, float]] = []  # ids and log probabilities, best first
    observed: dict[str, float] = {}

    @property
    def dropped_mass(self) -> float:
        """The probability that masks, biases and the bans of logit programs took away."""
        return 0.0 - math.expm1(self.log_kept_mass)


class Beam(Value, frozen=True):
    tokens: list[int]
    logprob: float
    score: float  # what beams are ranked by: `logprob` after the length penalty


class Lease(Value, frozen=True):
    """Draw up to `max_tokens` under one mask, ending early after a token of the mask `until`."""

    max_tokens: Annotated[int, Meta(ge=1, lt=1 << 31)]
    until: bytes | None = None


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


def splice_for(token: int, splices: list[Splice]) -> Splice | None:
    return next((s for s in splices if not s.when_sampled or token in s.when_sampled), None)


class SetResult(Message, frozen=True):
    json: bytes
    entry: Count = 0  # whose it is: the place in the stack


class Warn(Message, frozen=True):
    text: Name


class CancelOthers(Message, frozen=True):
    pass


class Log(Message, frozen=True):
    text: str


class Exit(Message, frozen=True):
    """The last message. The pool makes one up, with `killed`, for a guest that cannot."""

    error: str = ""
    cancelled: bool = False
    micros: Count = 0
    killed: bool = False
    unfit: str = ""  # the error, if this fork turns out to be the reply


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


class Idle(Message, frozen=True):
    """Let the other forks take a step. The reply is `Resumed`."""


class Fork(Message, frozen=True):
    """Become `count` sequences. Each gets its own `Forked`."""

    count: Annotated[int, Meta(ge=2, lt=1 << 31)]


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


# From the host.


class Start(Message, frozen=True):
    program: Program  # the guest always finds the code in `source`
    arg: str
    prompt: list[int]
    request: RequestInfo
    chat: ChatFormat = ChatFormat()
    stack: Stack = Stack()
    may_delegate: bool = False

    @property
    def is_builtin(self) -> bool:
        return self.program.builtin and all(entry.program.builtin for entry in self.stack.inner)


class Delegated(Message, frozen=True):
    """The replies that the job got. Without a `result`, the guest must do the rest itself."""

    replies: "list[Sampled | Resumed | Refused]"
    result: bytes | None = None


class Sampled(Message, frozen=True):
    """The net change to the sequence, and the last token drawn."""

    backtrack: int
    tokens: list[int]
    sampled: int
    steps: list[Step] = []  # of each token drawn, if they are tracked


class Resumed(Message, frozen=True):
    pass


class Forked(Message, frozen=True):
    seq_id: int
    group: list[int]  # in branch order; the first is the parent's


class Variable(Message, frozen=True):
    value: bytes | None
    version: int


class Written(Message, frozen=True):
    version: int


class Sequences(Message, frozen=True):
    seq_ids: list[int]


class Gathered(Message, frozen=True):
    json: dict[int, bytes]


class Answered(Message, frozen=True):
    json: bytes


class Scores(Message, frozen=True):
    logprobs: list[float]


class Likeliest(Message, frozen=True):
    tokens: list[tuple[int, float]]


class Continuations(Message, frozen=True):
    beams: list[Beam]


class Refused(Message, frozen=True):
    """The call raises in the controller, which may catch it."""

    message: str
    exception: Literal["ValueError", "RuntimeError", "TimeoutError"] = "ValueError"


Notice = SetPrompt | Splice | SetResult | Warn | CancelOthers | Log | Exit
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
    | Score
    | TopLogprobs
    | Beams
    | Delegate
)
GuestMessage = Notice | Call
HostMessage = (
    Start
    | Sampled
    | Resumed
    | Forked
    | Variable
    | Written
    | Sequences
    | Gathered
    | Answered
    | Scores
    | Likeliest
    | Continuations
    | Delegated
    | Refused
)

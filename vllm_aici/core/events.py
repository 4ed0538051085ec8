"""What a run is asked to do, and what it reports. Both cross from one process to another."""

from typing import Literal

from msgspec import Struct, field

from vllm_aici.protocol import (
    ChatFormat,
    Conversation,
    Message,
    Program,
    Stack,
    Step,
    Value,
    WriteVar,
)

FinishReason = Literal[
    "aici-stop", "length", "eos", "abort", "fail", "deadlock", "aici-out-of-fuel"
]


class Penalties(Value, frozen=True):
    """OpenAI's, and the repetition penalty. Only the last counts the prompt's tokens."""

    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)


class RunSpec(Value, frozen=True):
    """What a request says about its controller."""

    program: Program | None  # `None` generates without one
    arg: str = ""
    run_id: str = ""  # set if the client sees every event, as on `/v1/run`
    reply: bool = False  # whether it sees one linear reply, as on the OpenAI endpoints
    can_ask: bool = False
    empty_prompt: bool = False  # the request's one token stands in for none
    ignore_eos: bool = True  # without a program only
    patient: bool = False  # waits in a queue of any length, since its caller expects no 429
    chat: ChatFormat = ChatFormat()
    # vLLM finds these two in its own request instead.
    priority: int = 0  # the lowest goes first
    penalties: Penalties | None = None
    stack: Stack = Stack()  # `program` is the outermost entry
    media_end: int = 0  # the prompt's tokens up to here stand for images or sound, or lead to them
    top_logprobs: int | None = None  # track every token, with its entropy and this many others
    prediction: bytes = b""  # what the client expects the reply to be, more or less
    request_id: str = ""  # for the server's log
    labels: list[str] = field(default_factory=list)  # of the entries in metrics, or "" for none
    # Writes the plain reply. If it is given, a preset that fails is left out, and the run goes on.
    fallback: Program | None = None
    conversation: Conversation = Conversation()


class Usage(Struct, gc=False):
    sampled_tokens: int = 0  # AICI's count: one for each step, forced and idle ones too
    ff_tokens: int = 0  # tokens given to the model, whether or not they were cached
    computed_tokens: int = 0  # KV positions that the model computed
    steps: int = 0  # forward passes that the run took part in
    drafted: int = 0  # guessed tokens that passes checked
    accepted: int = 0  # of those, the ones that the model drew too
    accepted_prediction: int = 0  # the share of the request's `prediction` in these
    rejected_prediction: int = 0

    @property
    def cost(self) -> int:
        return 2 * self.sampled_tokens + self.ff_tokens


class Event(Message, frozen=True):
    seq_id: int


class PromptSet(Event, frozen=True):
    tokens: list[int]


class Branched(Event, frozen=True):
    parent: int


class Spliced(Event, frozen=True):
    backtrack: int
    tokens: list[int]
    forced: bool
    step: Step | None = None
    drafted: bool = False  # it was sampled where a draft had guessed it
    reason: str = ""  # why a check took tokens back


class Logged(Event, frozen=True):
    text: str


class Wrote(Event, frozen=True):
    write: WriteVar


class Asked(Event, frozen=True):
    ask_id: int
    json: bytes


class Finished(Event, frozen=True):
    reason: FinishReason
    error: str = ""


class Outcome(Struct, frozen=True):
    """What a run has to tell its client, besides text."""

    results: list[bytes | None] = []  # JSON, for each entry of the stack
    warnings: list[str] = []
    logs: str = ""  # of the fork that is the linear reply
    prediction: tuple[int, int] | None = None  # of the request's: tokens accepted and rejected

    @property
    def result(self) -> bytes | None:
        """The innermost."""
        return next(filter(None, reversed(self.results)), None)


class Report(Value, frozen=True):
    """What happened in a run since its last report."""

    events: list[PromptSet | Branched | Spliced | Logged | Wrote | Asked | Finished]
    micros: dict[int, int]  # controller time, by sequence
    usage: Usage  # since the start
    done: bool = False
    outcome: Outcome = Outcome()  # once done
    status: int = 200  # once done: 400 if it failed by the client's fault, or else 500
    # By sequence, which of the request's own entries has raised its error.
    culprits: dict[int, int] = field(default_factory=dict)

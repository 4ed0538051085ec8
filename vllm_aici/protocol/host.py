"""What the host says: `Start`, and then the reply to each call."""

from typing import Literal

from vllm_aici.protocol.base import Message
from vllm_aici.protocol.request import ChatFormat, Program, RequestInfo, Stack
from vllm_aici.protocol.sampling import Beam, Step


class Start(Message, frozen=True):
    program: Program  # the guest always finds the code in `source`
    arg: str
    prompt: bytes  # an `array("i")`
    request: RequestInfo
    chat: ChatFormat = ChatFormat()
    stack: Stack = Stack()
    may_delegate: bool = False
    is_reply: bool = False  # all text after the prompt goes to the client as one linear reply

    @property
    def may_share(self) -> bool:
        """Whether only our own code would run. DeclCtrl is data, and a worker opens no file."""
        programs = self.program, *(entry.program for entry in self.stack.inner)
        return all(p.builtin or (p.language == "declctrl" and not p.path) for p in programs)


class Delegated(Message, frozen=True):
    """Without a `result` the guest does the job itself, and its channel replays what was said."""

    result: bytes | None = None
    has_sampled: bool = False  # the job had a reply, so the guest has made progress


class Sampled(Message, frozen=True):
    """The net change to the sequence, and the last token drawn."""

    backtrack: int
    tokens: list[int]
    sampled: int
    steps: list[Step] = []  # of each token drawn, if they are tracked
    drafts: list[int] = []  # what the engine expects next
    # In a replay: `tokens` are what several calls in a row added, forced text included. No mask or
    # lease bounds them.
    retold: bool = False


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

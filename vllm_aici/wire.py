"""The JSON that `POST /v1/run` sends back. The server encodes these types; clients decode them."""

from typing import Any, Literal

from msgspec import Struct, field


class Usage(Struct):
    sampled_tokens: int = 0
    ff_tokens: int = 0
    cost: int = 0
    computed_tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    accepted_prediction: int = 0
    rejected_prediction: int = 0


class Piece(Struct, omit_defaults=True):
    """One change to a fork: `backtrack` tokens go, then `token_ids` are appended."""

    kind: Literal["forced", "sampled"]
    backtrack: int
    removed_bytes: int  # how many bytes of the text after the prompt go with them
    token_ids: list[int]
    text: str
    dropped_mass: float | None = None
    logprob: float | None = None  # these three are the model's own, before any mask
    top_logprobs: list[tuple[int, float]] = []
    entropy: float | None = None
    drawn_logprob: float | None = None  # after masks, biases and temperature, if nothing else acts
    drafted: bool = False  # it was sampled where a draft had guessed it
    reason: str = ""  # why a check took tokens back


class ForkDelta(Struct):
    """What happened to one fork since the last event.

    `backtrack` and `token_ids` are the net change to the whole sequence, which starts empty: a
    fork's first delta carries the prompt too. `pieces` has the changes after the prompt one by one.
    """

    index: int
    text: str = ""
    error: str = ""
    logs: str = ""
    storage: list[dict[str, Any]] = []
    micros: int = 0
    finish_reason: str | None = None
    backtrack: int = 0
    token_ids: list[int] = []
    pieces: list[Piece] = []
    parent: int | None = None  # in a new fork's first delta, whose `pieces` start at the fork
    parent_pieces: int | None = None  # with it: how many pieces the parent had of its own by then
    failed_entry: int | None = None  # with `error`: the place in the request's stack that raised it


class Event(Struct, tag_field="object"):
    pass


class InitialRun(Event, tag="initial-run"):
    id: str
    created: int
    model: str


class Concluding(Event, kw_only=True):
    results: list[Any] = field(default_factory=list)  # one for each entry of the stack
    warnings: list[str] = field(default_factory=list)


class RunDelta(Concluding, tag="run"):
    forks: list[ForkDelta]
    usage: Usage
    result: Any = None  # in the last one, like `results`, `warnings` and `status`
    status: int = 200  # 400 if the run failed by the client's fault, and 500 if by another's


class AskEvent(Event, tag="ask"):
    run_id: str
    ask_id: int
    fork: int
    value: Any


class Spellings(Event, tag="spellings"):
    """Only on request, ahead of the `RunDelta` that first has these tokens."""

    prompt: list[int] | None = None  # at the start, and again if the controller replaces it
    hex: dict[int, str] = {}  # the bytes of ordinary tokens
    special: dict[int, str] = {}  # the names of the others


class KeepAlive(Event, tag="keep-alive"):
    """AICI's client raises on an SSE comment, and passes over an event without forks."""


StreamEvent = InitialRun | RunDelta | AskEvent | KeepAlive


class ForkResult(Struct):
    index: int
    text: str
    token_ids: list[int]
    logs: str
    error: str
    finish_reason: str


class RunResult(Concluding, tag="run-result"):
    id: str
    model: str
    forks: list[ForkResult]
    variables: dict[str, str]
    usage: Usage
    result: Any = None  # the innermost

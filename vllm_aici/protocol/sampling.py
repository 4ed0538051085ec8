"""How tokens are drawn, and what is read off as they are."""

import math
from typing import Annotated

from msgspec import Meta

from vllm_aici.protocol.base import (
    MAX_DRAFTS,
    MAX_EXAMPLE_BYTES,
    MAX_NODES,
    MAX_OBSERVED,
    MAX_TEMPERATURE,
    MAX_TOP,
    Count,
    Token,
    Value,
)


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
    # With `track`, also read the model's distribution within the mask, and this many of its best.
    top_in_mask: Annotated[int, Meta(ge=0, le=MAX_TOP)] | None = None
    programs: Annotated[tuple[LogitProgram, ...], Meta(max_length=16)] = ()  # outermost first
    # With `track`, the temperature in force, for `Step.drawn_logprob`. Only the host sets it.
    drawn_at: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None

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
    log_mask_mass: float | None = None  # of the tokens in the mask, if `top_in_mask` asked for it
    top_in_mask: list[tuple[int, float]] = []
    drawn_logprob: float | None = None  # after the mask, biases, programs and temperature

    @property
    def dropped_mass(self) -> float:
        """The probability that masks, biases and the bans of logit programs took away."""
        return 0.0 - math.expm1(self.log_kept_mass)


class Beam(Value, frozen=True):
    tokens: list[int]
    logprob: float
    score: float  # what beams are ranked by: `logprob` after the length penalty


class Layout(Value, frozen=True):
    """What a generation's text will look like, so that the host can draft it."""

    # A JSON array of values that it might write, where a string is one that may stand anywhere in
    # them. With `[]` the host only copies from the context, and with nothing it makes no drafts
    # unasked.
    examples: Annotated[bytes, Meta(max_length=MAX_EXAMPLE_BYTES)] = b""
    written: Count = 0  # how many of its tokens the sequence has already


class Draft(Value, frozen=True):
    """A token that the engine expects, and the mask after it."""

    token: Token
    mask: bytes | None


class Lease(Value, frozen=True):
    """Draw up to `max_tokens`, ending early after a token of the mask `until`.

    They all have one mask. With `drafts` each has its own, and any other token ends the lease.
    """

    max_tokens: Annotated[int, Meta(ge=1, lt=1 << 31)]
    until: bytes | None = None
    steers: bool = False  # a token of `until` will probably change the mask
    drafts: Annotated[tuple[Draft, ...], Meta(max_length=MAX_DRAFTS)] | None = None

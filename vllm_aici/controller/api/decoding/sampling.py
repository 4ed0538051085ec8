"""How tokens are drawn, and the model's probabilities."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import UNSET, UnsetType

from vllm_aici import protocol
from vllm_aici.controller.api.tokens import Token, tokenize
from vllm_aici.controller.checks import (
    MAX_ITEMS,
    as_bytes,
    check_count,
    check_list,
    check_number,
    check_tokens,
)
from vllm_aici.controller.programs import Tracking
from vllm_aici.controller.session import current, ready
from vllm_aici.protocol import MAX_TEMPERATURE

MAX_FLOAT32 = 3.4e38


def set_sampling(
    *,
    temperature: float | UnsetType | None = UNSET,
    top_p: float | UnsetType | None = UNSET,
    top_k: int | UnsetType | None = UNSET,
    min_p: float | UnsetType | None = UNSET,
    logit_bias: Mapping[Token, float] | UnsetType | None = UNSET,
) -> None:
    """Change sampling from the next token on. `None` restores the request's value.

    `logit_bias` replaces the last map, and `-inf` bans a token.
    """
    given = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    changes = check_sampling({name: value for name, value in given.items() if value is not UNSET})
    if logit_bias is not UNSET:
        changes["bias"] = None if logit_bias is None else _packed(logit_bias)
    current().update_sampling(**changes)


def check_sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(values)
    for name, value in values.items():
        if value is None:
            continue
        if name == "top_k":
            check_count(name, value, least=-1)
        else:
            checked[name] = check_number(
                name, value, 0, MAX_TEMPERATURE if name == "temperature" else 1
            )
    if checked.get("top_p") == 0:
        raise ValueError("top_p must be above 0")
    return checked


def overrides_of(**values: Any) -> dict[str, Any]:
    """The sampling values for one call, checked. `None` keeps the value that is in force."""
    return check_sampling({name: value for name, value in values.items() if value is not None})


def _packed(bias: Mapping[Token, float]) -> protocol.Bias | None:
    if not isinstance(bias, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not be {type(bias).__name__}")
    ids = array("i", check_tokens(current().link, list(bias)))
    for token, value in bias.items():
        if value != -math.inf:
            check_number(f"logit_bias[{token}]", value, -MAX_FLOAT32, MAX_FLOAT32)
    return protocol.Bias(ids.tobytes(), array("f", bias.values()).tobytes()) if bias else None


def track(
    *, logprobs: bool = False, dropped_mass: bool = False, entropy: bool = False, top_k: int = 0
) -> None:
    """Record a `Step` for each sampled token, with no further pass. `track()` ends that.

    Each has the log probability and the dropped mass. `entropy` and `top_k` add to it.
    """
    top = check_count("top_k", top_k, 0, protocol.MAX_TOP)
    on = bool(logprobs or dropped_mass or entropy or top)
    current().programs.track(Tracking(on, bool(entropy), top))


def dropped_mass() -> float:
    """The probability that mask and bias took away at the last sampled token."""
    step = current().last_step
    if step is None:
        raise RuntimeError("dropped_mass needs a token sampled after track(dropped_mass=True)")
    return step.dropped_mass


async def top_logprobs(k: int) -> list[tuple[Token, float]]:
    """The model's `k` likeliest next tokens, best first, as `(id, logprob)`. Appends nothing."""
    session = await ready()
    call = protocol.TopLogprobs(check_count("k", k, 1, MAX_ITEMS))
    return session.link.call(call, protocol.Likeliest).tokens


async def score(
    texts: Sequence[str | bytes | Sequence[Token]], end: str | bytes | Token = ""
) -> list[float]:
    """Each text's summed log probability as what comes next, `end` included. Appends nothing.

    A text may be a list of ids, and `end` one id.
    """
    session = await ready()
    check_list("texts", texts)
    session.undo_heal()
    continuations = [check_tokens(session.link, _continuation(text, end)) for text in texts]
    needed = [tokens for tokens in continuations if tokens]
    logprobs: list[float] = []
    for first in range(0, len(needed), MAX_ITEMS):
        call = protocol.Score(needed[first : first + MAX_ITEMS])
        logprobs += session.link.call(call, protocol.Scores).logprobs
    answers = iter(logprobs)
    return [next(answers) if tokens else 0.0 for tokens in continuations]


def _continuation(text: str | bytes | Sequence[Token], end: str | bytes | Token) -> list[Token]:
    if isinstance(text, list | tuple):
        return [*text, *([end] if isinstance(end, int) else tokenize(end))]
    if isinstance(end, int):
        return [*tokenize(as_bytes("a text", text)), end]
    return tokenize(as_bytes("a text", text) + as_bytes("end", end))

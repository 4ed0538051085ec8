"""How a controller's sampling values are checked, and combine with the request's."""

import math

import msgspec

from vllm_aici.config import MIB, flag
from vllm_aici.core.context import Context
from vllm_aici.core.events import RunSpec
from vllm_aici.errors import ControllerError
from vllm_aici.logits.analysis import check_programs, row_cost
from vllm_aici.protocol import Follower, LogitProgram, RequestInfo, Sampling

# Dividing by less can overflow half-precision logits, and is greedy in all but name.
MIN_TEMPERATURE = 0.01


def overridden(request: RequestInfo, sampling: Sampling) -> RequestInfo:
    """Return `request` with the values that `sampling` sets. No top-k is 0."""
    values = {
        name: getattr(request if getattr(sampling, name) is None else sampling, name)
        for name in ("temperature", "top_p", "top_k", "min_p")
    }
    return msgspec.structs.replace(request, **{**values, "top_k": max(0, values["top_k"])})


def resolve(sampling: Sampling, request: RequestInfo) -> RequestInfo:
    """Return `request` with the values in force. Greedy is temperature 0, and needs no others."""
    values = overridden(request, sampling)
    if values.temperature < MIN_TEMPERATURE:
        return msgspec.structs.replace(values, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return values


def with_readouts(sampling: Sampling, spec: RunSpec, request: RequestInfo) -> Sampling:
    """Add what the client has asked to see."""
    if spec.top_logprobs is None:
        return sampling
    how, top = resolve(sampling, request), max(spec.top_logprobs, sampling.top)
    # The engine cuts the tail off after we have read the logits. Only `/v1/run` shows the figure.
    is_known = spec.run_id and how.top_p == 1 and not how.top_k and not how.min_p
    drawn_at = how.temperature if is_known else None
    return msgspec.structs.replace(sampling, track=True, entropy=True, top=top, drawn_at=drawn_at)


def with_followers_by(sampling: Sampling, length: int) -> Sampling:
    """After a backtrack past a follower's start, it follows from where the sequence ends."""
    if all(follower.start <= length for follower in sampling.followers):
        return sampling

    def moved(program: LogitProgram) -> LogitProgram:
        followers = tuple(Follower(f.prompt, min(f.start, length)) for f in program.followers)
        return msgspec.structs.replace(program, followers=followers)

    return msgspec.structs.replace(sampling, programs=tuple(map(moved, sampling.programs)))


def check_change(old: Sampling, new: Sampling, context: Context, longest: int) -> None:
    """`longest` is the most tokens that the sequence may come to have."""
    if new.bias and new.bias != old.bias:
        context.checks.bias(new.bias)
    if new.programs == old.programs or not new.programs:
        return
    size = context.vocabulary.size
    try:
        check_programs(new.programs, size)
    except ValueError as error:
        raise ControllerError(str(error)) from None
    title = new.programs[-1].title
    fixed, per_token = row_cost(new, size)
    if (needed := fixed + per_token * longest) > context.config.logits_memory_bytes:
        limit = f"{flag('logits_memory_mb')} is {context.config.logits_memory_mb}"
        raise ControllerError(f"{title} needs {math.ceil(needed / MIB)} MiB, and {limit}")
    for program in new.programs:
        if any(math.isnan(initial) for _, initial in program.states):
            raise ControllerError(f"{program.title} has a state that begins as NaN")
        for follower in program.followers:
            if len(follower.prompt) >= context.max_model_len:
                too_long = f"a follower's prompt of {len(follower.prompt)} tokens"
                raise ControllerError(f"{program.title}: {too_long} fills the model's context")
            context.checks.tokens(list(follower.prompt))

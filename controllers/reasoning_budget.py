"""Make a model think for at least, and at most, so many tokens.

    {"min_tokens": 64, "max_tokens": 512, "think_temperature": 0.8, "answer_temperature": 0}

A model that stops too early is nudged on. One that runs out of tokens is given a closing line,
which does not count toward the budget. The rest of the stack writes the answer, in which no
further block can open.
"""

import contextlib
import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

Count = Annotated[int, Meta(ge=0, le=1 << 30)]
Text = Annotated[str, Meta(min_length=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]


class Arg(Struct, forbid_unknown_fields=True):
    min_tokens: Annotated[Count, Meta(description="The fewest tokens of thought")] = 0
    max_tokens: Annotated[Count, Meta(description="The most tokens of thought")] = 1024
    open: Annotated[
        Text | None, Meta(description="Opens the block; the reasoning parser's, or else <think>")
    ] = None
    close: Annotated[
        Text | None, Meta(description="Closes the block; the reasoning parser's, or else </think>")
    ] = None
    nudge: Annotated[Text, Meta(description="Forced when the model stops too early")] = "\nWait,"
    wrap_up: Annotated[str, Meta(description="Forced when the budget runs out")] = (
        "\nThat is enough thought; I will answer now.\n"
    )
    think_temperature: Annotated[
        Temperature | None, Meta(description="For the thought; by default the request's")
    ] = None
    answer_temperature: Annotated[
        Temperature | None, Meta(description="For the answer; by default the request's")
    ] = None

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError("`min_tokens` is above `max_tokens`")


def is_special(token: int) -> bool:
    return not aici.detokenize([token])


def spelled(tokens: list[int]) -> bytes:
    """A special token has no text to compare, so it gets some that is not UTF-8."""
    return b"".join(aici.detokenize([token]) or b"\xff%d\xff" % token for token in tokens)


def block_state(opener: str, closer: str) -> str:
    """A chat template, a prefill or an outer controller may have opened the block, or closed it."""
    markers = aici.tokenize(opener.strip() or opener), aici.tokenize(closer.strip() or closer)
    tokens, own = aici.get_tokens(), {*markers[0], *markers[1]}
    # Any other special token ends a turn, and an earlier turn may well mention the markers.
    start = len(tokens)
    while start and (tokens[start - 1] in own or not is_special(tokens[start - 1])):
        start -= 1
    turn, (opens, closes) = spelled(tokens[start:]), map(spelled, markers)
    if turn.rfind(opens) > turn.rfind(closes):
        return "open"
    return "closed" if turn.rstrip().endswith(closes) else "new"


async def think(arg: Arg, closer: str, stops: list[str | int]) -> None:
    used = nudges = 0
    while True:
        left = arg.max_tokens - used
        thought = await aici.gen_tokens(
            stop_at=stops,
            keep_stop=False,
            max_tokens=left,
            whole_characters=True,
            temperature=arg.think_temperature,
        )
        used += len(thought)
        cut = (stop := aici.last_stop()) is not None and stop.reason == "max_tokens"
        if cut or used >= arg.min_tokens:
            break
        used += len(await aici.FixedTokens(aici.tokenize(arg.nudge)[: arg.max_tokens - used]))
        nudges += 1
    aici.set_result({"thinking_tokens": used, "nudges": nudges, "cut": cut})
    await aici.FixedTokens((arg.wrap_up if cut else "") + closer)


async def main() -> None:
    arg, parser = aici.get_arg(Arg), aici.reasoning()
    await aici.GetPrompt()
    opener = arg.open or (parser.open if parser else "<think>")
    closer = arg.close or (parser.close if parser else "</think>")
    if parser and not arg.close and parser.end_ids:
        stops: list[str | int] = [*parser.end_ids]
    else:
        stops = [closer, *[token for token in aici.tokenize(closer) if is_special(token)][:1]]
    # A blank line would be part of the answer, which a format may not allow.
    formatted = any("response_format" in name for name in aici.get_request().inner)
    gap = "" if formatted or (parser and parser.start == "required") else "\n\n"

    state = block_state(opener, closer)
    if state == "closed":
        aici.set_result({"thinking_tokens": 0, "nudges": 0, "cut": False})
        if arg.min_tokens:
            aici.warn("reasoning-budget: the prompt has closed the block, so min_tokens is not met")
    else:
        await aici.FixedTokens(opener if state == "new" else "")
        await think(arg, closer + gap, [*stops, *aici.eos_tokens()])

    if arg.answer_temperature is not None:
        aici.set_sampling(temperature=arg.answer_temperature)
    opening = aici.tokenize(opener.strip() or opener)
    specials = [token for token in opening if is_special(token)]
    if specials == opening[:1] == opening:
        aici.set_sampling(logit_bias={opening[0]: -math.inf})
    with contextlib.nullcontext() if specials else aici.ban([opener.strip() or opener]):
        await aici.rest()


aici.log_level = 0
aici.start(main())

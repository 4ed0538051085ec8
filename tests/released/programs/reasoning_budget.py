"""Make a model think for at least, and at most, so many tokens.

    {"min_tokens": 64, "max_tokens": 512, "think_temperature": 0.8, "answer_temperature": 0}

A model that stops too early is nudged on. One that runs out of tokens is given a closing line,
which does not count toward the budget.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

Count = Annotated[int, Meta(ge=0, le=1 << 30)]
Text = Annotated[str, Meta(min_length=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]


class Arg(Struct, forbid_unknown_fields=True):
    min_tokens: Count = 0
    max_tokens: Count = 1024
    open: Text = "<think>"
    close: Text = "</think>"
    nudge: Text = "\nWait,"
    wrap_up: str = "\nThat is enough thought; I will answer now.\n"
    think_temperature: Temperature | None = None
    answer_temperature: Temperature | None = None

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError("`min_tokens` is above `max_tokens`")


def already_opened(prompt: list[int], marker: str) -> bool:
    """Some chat templates open the block themselves. A special token has no text to compare."""
    tail, tokens = prompt[-len(marker.encode()) - 4 :], aici.tokenize(marker.strip())
    while tail and aici.detokenize(tail[-1:]).isspace():
        tail.pop()
    text = aici.detokenize(tail).rstrip()
    return tail[-len(tokens) :] == tokens or text.endswith(marker.strip().encode())


async def main() -> None:
    arg = aici.get_arg(Arg)
    if not already_opened(await aici.GetPrompt(), arg.open):
        await aici.FixedTokens(arg.open)
    close = aici.tokenize(arg.close)
    special = [token for token in close if not aici.detokenize([token])]
    stops: list[str | int] = [arg.close, *special[:1], *aici.eos_tokens()]

    aici.set_sampling(temperature=arg.think_temperature)
    used = nudges = 0
    while True:
        left = arg.max_tokens - used
        used += len(await aici.gen_tokens(stop_at=stops, keep_stop=False, max_tokens=left))
        if used >= arg.min_tokens:
            break
        used += len(await aici.FixedTokens(aici.tokenize(arg.nudge)[: arg.max_tokens - used]))
        nudges += 1

    stop = aici.last_stop()
    cut = stop is not None and stop.reason == "max_tokens"
    aici.set_result({"thinking_tokens": used, "nudges": nudges, "cut": cut})
    await aici.FixedTokens((arg.wrap_up if cut else "") + arg.close + "\n\n")
    aici.set_sampling(temperature=arg.answer_temperature)
    if (await aici.sample_until())[-1] not in aici.eos_tokens():
        await aici.NextToken()  # out of tokens: this ends the run with `length`


aici.log_level = 0
aici.start(main())

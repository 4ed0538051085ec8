"""Don't repeat yourself: penalise a token the more, the longer the repeat that it would extend.

    {"multiplier": 0.8, "base": 1.75, "allowed_length": 2}

The prompt counts. No repeat reaches back over a token that contains a breaker, and such a token
is never penalised, so that lists and chat turns can keep their form.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

LONGEST = 50

Text = Annotated[str, Meta(min_length=1)]


class Arg(Struct, forbid_unknown_fields=True):
    multiplier: Annotated[
        float, Meta(ge=0, le=1e4, description="The penalty for a repeat of the allowed length")
    ] = 0.8
    base: Annotated[
        float, Meta(ge=1, le=100, description="How much the penalty grows with each further token")
    ] = 1.75
    allowed_length: Annotated[
        int, Meta(ge=1, le=LONGEST, description="The longest repeat that costs nothing")
    ] = 2
    breakers: Annotated[
        tuple[Text, ...], Meta(max_length=64, description="Texts at which a repeat ends")
    ] = ("\n", ":", '"', "*")


async def main() -> None:
    arg = aici.get_arg(Arg)
    x, tokens = aici.logits(), aici.context()
    for breaker in arg.breakers:
        if not aici.tokens_containing([breaker]).num_set():
            aici.warn(f"the breaker {breaker!r} has no effect: no single token contains it")
    is_plain = ~aici.tensor(aici.tokens_containing(arg.breakers))
    since_breaker = is_plain[tokens[-LONGEST:]].flip().cumprod().sum()
    length = tokens.repeat_lengths(LONGEST).minimum(since_breaker)

    penalty = arg.multiplier * (arg.base ** (length - arg.allowed_length)).clamp(max=1e24)
    lowered = x[tokens] - aici.where((length >= arg.allowed_length) & is_plain[tokens], penalty, 0)
    # A token that stands in several places gets the penalty of its longest repeat.
    with aici.set_logits(x.scatter_reduce(tokens, lowered, "amin")):
        await aici.rest()


aici.log_level = 0
aici.start(main())

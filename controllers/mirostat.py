"""Mirostat 2: keep the text's surprise near a target, by moving a cut-off after each token.

    {"tau": 5, "eta": 0.1}

It measures surprise before temperature, so use it at a temperature of 1.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    tau: Annotated[float, Meta(ge=0, le=100, description="The target, in bits a token")] = 5
    eta: Annotated[float, Meta(ge=0, le=100, description="How fast the cut-off moves")] = 0.1


def surprise(logits: aici.Expr) -> aici.Expr:
    return logits.log_softmax() / -math.log(2)


async def main() -> None:
    arg = aici.get_arg(Arg)
    x, mu = aici.logits(), aici.State(2 * arg.tau)
    kept = aici.where((surprise(x) <= mu) | (x == x.max()), x, -math.inf)
    mu.update(mu - arg.eta * (surprise(kept)[aici.sampled()] - arg.tau))
    with aici.set_logits(kept):
        await aici.rest()


aici.log_level = 0
aici.start(main())

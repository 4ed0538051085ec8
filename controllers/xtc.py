"""Exclude top choices: now and then, drop all of the likely tokens but the least likely.

    {"threshold": 0.1, "probability": 0.5}

Where only one token is likely, it stays. So the text loses its clichés and keeps its grammar.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    threshold: Annotated[
        float, Meta(gt=0, le=1, description="The probability from which a token counts as likely")
    ] = 0.1
    probability: Annotated[
        float, Meta(ge=0, le=1, description="The share of steps in which tokens are dropped")
    ] = 0.5


async def main() -> None:
    arg = aici.get_arg(Arg)
    x = aici.logits()
    least_likely = aici.where(x.softmax() >= arg.threshold, x, math.inf).min()
    ceiling = aici.where(aici.uniform() < arg.probability, least_likely, math.inf)
    with aici.set_logits(aici.where(x <= ceiling, x, -math.inf)):
        await aici.rest()


aici.log_level = 0
aici.start(main())

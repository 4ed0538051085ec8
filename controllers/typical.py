"""Locally typical sampling: keep the tokens that are about as surprising as expected.

    {"mass": 0.9}

Tokens are ranked by how near their surprise is to the entropy, and kept until they reach `mass`.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    mass: Annotated[float, Meta(gt=0, le=1, description="The probability to keep")] = 0.9


async def main() -> None:
    arg = aici.get_arg(Arg)
    x = aici.logits()
    distance = (x.log_softmax() + x.entropy()).abs()
    order = distance.argsort()
    last_kept = (x.softmax()[order].cumsum() < arg.mass).sum().long()
    with aici.set_logits(aici.where(distance <= distance[order[last_kept]], x, -math.inf)):
        await aici.rest()


aici.log_level = 0
aici.start(main())

"""Sample only among the logits within n standard deviations of the largest.

    {"n": 1}

The set does not depend on the temperature, so a high one stays coherent.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    n: Annotated[float, Meta(ge=0, le=1e6, description="How many standard deviations to keep")] = 1


async def main() -> None:
    arg = aici.get_arg(Arg)
    x = aici.logits()
    with aici.set_logits(aici.where(x >= x.max() - arg.n * x.std(), x, -math.inf)):
        await aici.rest()


aici.log_level = 0
aici.start(main())

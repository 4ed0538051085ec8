"""Never write the same n tokens twice. The prompt counts.

{"n": 3}
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    n: Annotated[int, Meta(ge=1, le=256, description="The length of an n-gram, in tokens")]


async def main() -> None:
    arg = aici.get_arg(Arg)
    tokens = aici.context()
    completes_ngram = tokens.repeat_lengths(max(1, arg.n - 1)) >= arg.n - 1
    ceiling = aici.where(completes_ngram, -math.inf, math.inf)
    with aici.set_logits(aici.logits().scatter_reduce(tokens, ceiling, "amin")):
        await aici.rest()


aici.log_level = 0
aici.start(main())

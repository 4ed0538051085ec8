"""Mark the text, so that whoever has the key can recognise it with `aici detect`.

    {"key": "a secret", "fraction": 0.25, "bias": 2}

The key and the previous token choose a green share of the vocabulary, which gets a bias.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    key: Annotated[str | int, Meta(description="The secret that detection needs")]
    fraction: Annotated[
        float, Meta(gt=0, lt=1, description="The share of the vocabulary that is green")
    ] = 0.25
    bias: Annotated[float, Meta(ge=0, le=100, description="What a green logit gains")] = 2


async def main() -> None:
    arg = aici.get_arg(Arg)
    green = aici.token_hash(str(arg.key), aici.context()[-1], aici.token_ids()) < arg.fraction
    with aici.set_logits(aici.logits() + arg.bias * green.float()):
        await aici.rest()


aici.log_level = 0
aici.start(main())

"""Reply with the best text that a beam search finds. The result lists all the beams.

    {"width": 4, "length_penalty": 1}

Beams share their KV cache, and need no sandbox each. In a stack it stands last.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    width: Annotated[int, Meta(ge=1, le=128, description="How many beams to keep")] = 4
    length_penalty: Annotated[
        float, Meta(ge=-10, le=10, description="Above 0 favours long texts, and below 0 short ones")
    ] = 1


def text_of(beam: aici.Beam) -> str:
    return aici.detokenize(beam.tokens).decode(errors="replace")


async def main() -> None:
    arg = aici.get_arg(Arg)
    beams = await aici.beams(arg.width, length_penalty=arg.length_penalty)
    listed = [
        {"text": text_of(b), "tokens": b.tokens, "logprob": b.logprob, "score": b.score}
        for b in beams
    ]
    aici.set_result({"beams": listed})
    await aici.FixedTokens(best := beams[0].tokens)
    if not set(best[-1:]) & set(aici.eos_tokens()):
        await aici.NextToken()  # out of tokens: this ends the run with `length`


aici.log_level = 0
aici.start(main())

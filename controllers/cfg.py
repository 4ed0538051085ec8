"""Classifier-free guidance: lean away from what the model would say after another prompt.

    {"negative_prompt": "A dull story:", "scale": 1.5}

Both prompts get the same reply, in the same forward passes. An empty `negative_prompt` stands for
the last token of the request's own.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    negative_prompt: Annotated[
        str | list[dict[str, Any]], Meta(description="A whole other prompt: text, or messages")
    ]
    scale: Annotated[
        float, Meta(ge=-100, le=100, description="1 changes nothing, and more leans further away")
    ] = 1.5


async def main() -> None:
    arg = aici.get_arg(Arg)
    prompt = await aici.GetPrompt()
    wanted = aici.logits().log_softmax()
    unwanted = aici.follower(arg.negative_prompt or prompt[-1:]).logits().log_softmax()
    with aici.set_logits(unwanted + arg.scale * (wanted - unwanted)):
        await aici.rest()


aici.log_level = 0
aici.start(main())

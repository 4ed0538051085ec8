"""Complete a prompt that ends in the middle of a word.

    {"stop": ["\\n"]}

The prompt's last token is seldom the one that the whole word starts with. It is taken back, and
the model goes on with any token that begins with the same letters.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

Text = Annotated[str, Meta(min_length=1)]


class Arg(Struct, forbid_unknown_fields=True):
    prefill: Annotated[
        str, Meta(description="Added to the prompt first: in a chat, the reply's start")
    ] = ""
    stop: Annotated[list[Text], Meta(description="Texts that end the reply")] = []

    def __post_init__(self) -> None:
        if self.stop and (inner := aici.get_request().inner):
            raise ValueError(f"with `stop`, {inner[0]} cannot follow: use the request's own stop")


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.FixedTokens(arg.prefill, special=False)
    await aici.heal()
    if arg.stop:
        await aici.gen_tokens(stop_at=arg.stop, keep_stop=False, max_tokens=None)
    else:
        await aici.rest()


aici.log_level = 0
aici.start(main())

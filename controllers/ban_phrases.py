"""Keep phrases out of the reply, however the model spells them in tokens.

    {"phrases": ["delve", "As an AI"], "regexes": ["\\\\d{3}-\\\\d{4}"], "ignore_case": true}

When one appears, go back to the token that it starts in, and have the model choose another. Text
is streamed as soon as it cannot be the start of a match.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

Text = Annotated[str, Meta(min_length=1)]


class Arg(Struct, forbid_unknown_fields=True):
    phrases: Annotated[list[Text], Meta(description="Texts that may not appear")] = []
    regexes: Annotated[list[Text], Meta(description="Patterns that may match nowhere")] = []
    ignore_case: Annotated[bool, Meta(description="Ban them in any case")] = False

    def __post_init__(self) -> None:
        aici.ban(self.phrases, self.regexes, self.ignore_case)  # a bad one is a bad argument


def report(rewinds: int) -> None:
    aici.set_result({"rewinds": rewinds})


async def main() -> None:
    arg = aici.get_arg(Arg)
    report(0)
    with aici.ban(arg.phrases, arg.regexes, arg.ignore_case, on_rewind=report):
        await aici.rest()


aici.log_level = 0
aici.start(main())

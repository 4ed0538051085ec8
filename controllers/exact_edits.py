"""Make the old text of an edit a span of the file, as the conversation last showed it.

    {"arguments": ["old_string", "old_str"]}

It acts only where just one span is the same apart from whitespace, line numbers or a few
characters. The result is `{"repairs": N}`.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

import pyaici.server as aici
from pyaici import guards


class Arg(Struct, forbid_unknown_fields=True):
    arguments: Annotated[
        list[str], Meta(min_length=1, description="The names of arguments that must quote a file")
    ] = field(default_factory=lambda: ["old_string", "old_str"])


async def main() -> None:
    await guards.run(guards.ExactEdits(aici.get_arg(Arg).arguments))


aici.log_level = 0
aici.start(main())

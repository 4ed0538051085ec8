"""Put a placeholder in place of secrets, in thinking, text and the arguments of calls.

    {"kinds": ["email", "key"], "phrases": ["Project Osprey"], "regexes": ["EMP-\\\\d+"]}

With nothing named, it redacts every kind. The result is `{"repairs": N}`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

import pyaici.server as aici
from pyaici import guards

Text = Annotated[str, Meta(min_length=1)]
Kind = Literal["email", "phone", "card", "key"]


class Arg(Struct, forbid_unknown_fields=True):
    regexes: Annotated[list[Text], Meta(description="Patterns whose matches are replaced")] = []
    phrases: Annotated[list[Text], Meta(description="Texts that are replaced")] = []
    kinds: Annotated[list[Kind], Meta(description="Known kinds of secret")] = []
    placeholder: Annotated[str, Meta(description="What stands in their place")] = "[REDACTED]"

    def __post_init__(self) -> None:
        self.guard()  # a bad pattern is a bad argument

    def guard(self) -> guards.Redact:
        return guards.Redact(self.regexes, self.phrases, self.kinds, self.placeholder)


async def main() -> None:
    await guards.run(aici.get_arg(Arg).guard())


aici.log_level = 0
aici.start(main())

"""Hold every tool call to the request's tools, strict or not.

    {}

A call that names no tool, or breaks its schema or grammar, is written again from where it went
wrong, before the client sees it. The result is `{"repairs": N}`.
"""

from msgspec import Struct

import pyaici.server as aici
from pyaici import guards


class Arg(Struct, forbid_unknown_fields=True):
    pass


async def main() -> None:
    aici.get_arg(Arg)
    await guards.run(guards.ValidCalls())


aici.log_level = 0
aici.start(main())

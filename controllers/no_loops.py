"""Break off text that keeps repeating, and close thinking that keeps looping.

Tables, code and data repeat by right, and are left alone unless they seem never to end.
The result is `{"repairs": N}`.
"""

from msgspec import Struct

import pyaici.server as aici
from pyaici import guards


class Arg(Struct, forbid_unknown_fields=True):
    """It takes no argument."""


async def main() -> None:
    aici.get_arg(Arg)
    await guards.run(guards.NoLoops())


aici.log_level = 0
aici.start(main())

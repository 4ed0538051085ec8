"""Speed up a reply that repeats parts of its prompt or of itself. No token changes.

Whenever the reply's last words have occurred before, what followed them there is the draft of the
next forward pass. It takes no argument.
"""

from msgspec import Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    pass


async def main() -> None:
    aici.get_arg(Arg)
    with aici.draft():
        await aici.rest()


aici.log_level = 0
aici.start(main())

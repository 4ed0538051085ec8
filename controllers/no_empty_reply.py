"""Let no turn end with neither text nor a tool call.

Thinking that the model leaves open is closed, and a call that it left there becomes a call.
The result is `{"repairs": N}`.
"""

from msgspec import Struct

import pyaici.server as aici
from pyaici import guards


class Arg(Struct, forbid_unknown_fields=True):
    """It takes no argument."""


async def main() -> None:
    aici.get_arg(Arg)
    await guards.run(guards.NoEmptyReply())


aici.log_level = 0
aici.start(main())

"""Have a tool call written again if the last calls were the same, and had the same result.

    {"times": 2}

An agent that waits for something may ask as often as it likes. The result is `{"repairs": N}`.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici
from pyaici import guards


class Arg(Struct, forbid_unknown_fields=True):
    times: Annotated[int, Meta(ge=1, description="How many equal calls may come in a row")] = 2


async def main() -> None:
    await guards.run(guards.NoRepeatCalls(aici.get_arg(Arg).times))


aici.log_level = 0
aici.start(main())

"""Repair an agent's empty turns, loops, repeated or invalid calls, and inexact edits.

    {"no_loops": false}

It is the five controllers of those names as one, and each can be turned off.
The result is `{"repairs": N}`.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici
from pyaici import guards


class Arg(Struct, forbid_unknown_fields=True):
    no_empty_reply: Annotated[bool, Meta(description="Let no turn end with nothing")] = True
    no_loops: Annotated[bool, Meta(description="Break off text that keeps repeating")] = True
    no_repeat_calls: Annotated[bool, Meta(description="Have a futile call written again")] = True
    valid_calls: Annotated[bool, Meta(description="Hold each call to the request's tools")] = True
    exact_edits: Annotated[bool, Meta(description="Mend the old text of an edit")] = True


async def main() -> None:
    arg = aici.get_arg(Arg)
    # The last has the first say, so a call is valid and exact before it is compared with others.
    kinds: dict[type[guards.Guard], bool] = {
        guards.NoEmptyReply: arg.no_empty_reply,
        guards.NoLoops: arg.no_loops,
        guards.NoRepeatCalls: arg.no_repeat_calls,
        guards.ExactEdits: arg.exact_edits,
        guards.ValidCalls: arg.valid_calls,
    }
    await guards.run(*(kind() for kind, is_on in kinds.items() if is_on))


aici.log_level = 0
aici.start(main())

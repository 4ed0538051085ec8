"""The guard against a turn that ends with neither text nor a call."""

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict

_EMPTY = "the turn has no text and no call"
_STRANDED = "a call was left in the thinking"


class NoEmptyReply(Guard):
    name = "no-empty-reply"
    on = ("call", "end")  # a call is held, since it may have to be moved out of the thinking
    max_retries = 8  # a model that may not end often writes a blank, and tries again

    def __call__(self, reply: aici.Reply) -> Verdict:
        if reply.event != "end" or reply.is_cut or reply.calls or reply.text.strip():
            return None
        if not reply.is_thinking:
            return aici.Retry(reason=_EMPTY)
        if (calls := reply.stranded_call) and (markers := aici.reasoning()):
            if reply.unseen.endswith(calls):
                return aici.Replace(
                    reply.unseen.removesuffix(calls) + markers.close + calls, reason=_STRANDED
                )
            return aici.Retry(insert=markers.close + calls, reason=_STRANDED)
        return aici.Finish(reason=_EMPTY)

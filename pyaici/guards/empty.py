"""The guard against a turn that ends with neither text nor a call."""

from itertools import takewhile

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict
from pyaici.guards.history import text_of

_EMPTY = "the turn has no text and no call"
_STRANDED = "a call was left in the thinking"
_TAIL = 32  # so many characters at the end of a message are looked for at the end of the prompt


class NoEmptyReply(Guard):
    name = "no-empty-reply"
    on = ("call", "end")  # a call is held, since it may have to be moved out of the thinking
    max_retries = 8  # a model that may not end often writes a blank, and tries again

    def __call__(self, reply: aici.Reply) -> Verdict:
        if reply.event != "end" or reply.is_cut or reply.calls or reply.text.strip():
            return None
        if not reply.is_thinking:
            return None if _continues_a_text() else aici.Retry(reason=_EMPTY)
        if (calls := reply.stranded_call) and (markers := aici.reasoning()):
            if reply.unseen.endswith(calls):
                return aici.Replace(
                    reply.unseen.removesuffix(calls) + markers.close + calls, reason=_STRANDED
                )
            return aici.Retry(insert=markers.close + calls, reason=_STRANDED)
        return aici.Finish(reason=_EMPTY)


def _continues_a_text() -> bool:
    """Whether the prompt ends inside an assistant's message that has text already."""
    messages = aici.conversation().messages
    if not messages or messages[-1].get("role") != "assistant":
        return False
    said = text_of(messages[-1])
    if markers := aici.reasoning():
        said = said.rpartition(markers.close.strip())[2].partition(markers.open.strip())[0]
    ending = said.strip()[-_TAIL:].encode(errors="replace")
    prompt = aici.get_tokens()[: aici.get_prompt_len()]
    # A special token has no bytes, and closes the message.
    pieces = [*takewhile(bool, (aici.detokenize([token]) for token in prompt[: -8 * _TAIL : -1]))]
    return bool(ending) and b"".join(reversed(pieces)).rstrip().endswith(ending)

"""The guard against a call that has been made again and again, to no effect."""

import re
from collections.abc import Sequence
from typing import Any

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict
from pyaici.guards.history import Message, before_call, exchanges

# An agent that waits for something is right to ask again, however often it gets the same answer.
_WAITS = re.compile(r"(?i)(?<![a-z])(?:sleep|wait|poll)(?![a-z])")
_NOT_YET = re.compile(
    r"(?i)(?<![a-z])(?:pending|running|queued|waiting|starting|processing|building|in.progress"
    r"|not (?:yet )?(?:ready|done|finished)|no new|try again|retry)(?![a-z])"
)
_MAX_STATUS_CHARS = 500  # a longer result is a document that happens to have such a word


class NoRepeatCalls(Guard):
    name = "no-repeat-calls"
    on = ("call",)

    def __init__(self, times: int = 2) -> None:
        self._times = times

    def __call__(self, reply: aici.Reply) -> Verdict:
        call = reply.call
        if call is None or call.arguments is None:
            return None
        if is_futile(before_call(reply), call.name, call.arguments, self._times):
            return aici.Retry(reason="this call has had the same result each time")
        return None


def is_futile(messages: Sequence[Message], name: str, arguments: Any, times: int) -> bool:
    """Whether each of the last `times` calls was this one, and all had one result."""
    last = exchanges(messages)[-times:]
    if len(last) < times or any((e.name, e.arguments) != (name, arguments) for e in last):
        return False
    result = last[0].result
    if result is None or any(exchange.result != result for exchange in last):
        return False
    if any(message.get("role") == "user" for message in messages[last[-1].position :]):
        return False  # the user may have changed something, or asked for it
    command = arguments.get("command") or arguments.get("cmd") or ""
    is_status = len(result) <= _MAX_STATUS_CHARS and _NOT_YET.search(result)
    return not (is_status or _WAITS.search(f"{name} {command}"))

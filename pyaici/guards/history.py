"""The tool calls of a conversation, each with its result."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import pyaici.server as aici

Message = Mapping[str, Any]


class Exchange(NamedTuple):
    name: str
    arguments: Any  # as text, if they are not JSON
    result: str | None
    position: int  # of the message with the call


def before_call(reply: aici.Reply) -> list[Message]:
    """The conversation, and then the reply's own calls that come before `reply.call`."""
    earlier = [
        {"function": {"name": call.name, "arguments": call.arguments}}
        for call in takewhile(lambda call: call != reply.call, reply.calls)
    ]
    return [*aici.conversation().messages, {"role": "assistant", "tool_calls": earlier}]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content)


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any("text" not in part for part in content)


def exchanges(messages: Sequence[Message]) -> list[Exchange]:
    """Oldest first. A result with an image is unknown."""
    found: list[Exchange] = []
    waiting: list[tuple[Any, int]] = []  # the ids of unanswered calls, and their places in `found`
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            # Some clients number the calls of each turn anew, and some give no ids at all.
            waiting = [(call.get("id"), len(found) + i) for i, call in enumerate(calls)]
            found += (_exchange(call, position) for call in calls)
        elif message.get("role") == "tool" and waiting:
            answered = (entry for entry in waiting if entry[0] == message.get("tool_call_id"))
            waiting.remove(entry := next(answered, waiting[0]))
            if not has_media(message):
                found[entry[1]] = found[entry[1]]._replace(result=text_of(message))
    return found


def _exchange(call: Mapping[str, Any], position: int) -> Exchange:
    function = call.get("function") or {}
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return Exchange(function.get("name") or "", arguments, None, position)

"""The guard against a call that names no tool, or does not fit its tool."""

from difflib import get_close_matches
from typing import Any

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict


class ValidCalls(Guard):
    name = "valid-calls"
    on = ("call",)

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def __call__(self, reply: aici.Reply) -> Verdict:
        call = reply.call
        if call is None:
            return None
        try:
            if (fault := aici.call_fault(call)) is None:
                return None
            # The same call has come back if only a validator, and no mask, can see its fault.
            if (text := reply.text_of(call)) in self._tried:
                return aici.Retry(at=call, reason=fault)
            self._tried.add(text)
            tools = meant(call.name, aici.conversation().tools)
            return aici.Retry(at=call, constraint=aici.CallConstraint(tools), reason=fault)
        except RuntimeError as error:  # the tool's own schema or grammar is at fault
            aici.warn(f"valid-calls cannot check {call.name[:80]!r}: {error}")
            return None


def meant(name: str, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tool of this name, or else those of a similar one, or else all.

    Masks alone would lead a model that begins `search_web` to `search_files`, not to `web_search`.
    """
    named = {(tool.get(tool.get("type", "")) or tool).get("name", ""): tool for tool in tools}
    if name in named:
        return [named[name]]
    by_words = {_words(own): tool for own, tool in named.items()}
    return [
        by_words[own] for own in get_close_matches(_words(name), by_words, n=1, cutoff=0.7)
    ] or tools


def _words(name: str) -> str:
    return " ".join(sorted(name.rpartition(".")[2].lower().replace("-", "_").split("_")))

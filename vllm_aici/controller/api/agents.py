"""For controllers that stand between an agent and the model: the request's chat, and its reply."""

import json
import typing
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal

import msgspec

from vllm_aici import protocol
from vllm_aici.controller.api.thoughts import reasoning, thinking
from vllm_aici.controller.checks import check_count
from vllm_aici.controller.session import current
from vllm_aici.controller.verdicts import Event, Reply
from vllm_aici.controller.watching import Watch
from vllm_aici.generation import replies
from vllm_aici.generation.stops import Stop

_MAX_NAME_CHARS = 64


class Conversation:
    """A chat request's fields, in the form of chat completions. Each is fetched on first use."""

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """A picture or a sound keeps only its `type`."""
        messages = self._read("messages")
        for message in messages:
            for call in message.get("tool_calls") or ():
                function = call.get("function") or {}
                if not isinstance(function.get("arguments", ""), str):  # a template had them parsed
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return messages

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        return self._read("tools")

    @cached_property
    def tool_choice(self) -> str | dict[str, Any] | None:
        return self._read("tool_choice")

    def _read(self, field: Literal["messages", "tools", "tool_choice"]) -> Any:
        data = current().link.call(protocol.ReadConversation(field), protocol.Answered).json
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError:  # it has a lone surrogate
            return json.loads(data)


def conversation() -> Conversation:
    """The request's `messages`, `tools` and `tool_choice`. They are empty for a plain prompt."""
    session = current()
    if session.conversation is None:
        session.conversation = Conversation()
    return session.conversation


def count(name: str, n: int = 1) -> None:
    """Add `n` to the server's metric `vllm:aici_events_total`, under this controller and `name`."""
    if not isinstance(name, str):
        raise TypeError(f"name must be str, not {type(name).__name__}")
    if not (0 < len(name) <= _MAX_NAME_CHARS and name.isprintable()):
        raise ValueError(f"name must have from 1 to {_MAX_NAME_CHARS} printable characters")
    link = current().link
    link.notify(protocol.Counted(name, check_count("n", n), link.depth))


class CallConstraint(replies.CallConstraint):
    """One whole call, in the format of the server's tool parser, that fits one of `tools`."""

    def __init__(self, tools: Iterable[dict[str, Any]]) -> None:
        super().__init__(current().vocabulary, list(tools))


def call_fault(call: replies.Call) -> str | None:
    """Why a call does not fit the request's tools, or `None` if it does."""
    fault = replies.Tools(conversation().tools).fault(call.name, call.arguments)
    return fault[0] if fault else None


class watch:  # lower case, as it is used like a function
    """Show `callback` each part of what is generated inside the block, before it is streamed.

    `on` is one or several of "line", "thought", "call" and "end". The callback gets a `Reply`, may
    be async, and returns `None` to go on, or else a `Hold`, `Retry`, `Replace` or `Finish`. After
    `max_retries`, a `Retry` gives way with a warning. With `every`, a line of that many tokens
    counts as ended. `hold` may name the parts to hold back; others are streamed unless `Hold`.
    `on_repair` is called with each new count of `repairs`.
    """

    def __init__(
        self,
        callback: Callable[[Reply], object],
        on: Event | Iterable[Event] = "end",
        *,
        max_retries: int = 4,
        every: int | None = None,
        hold: bool | Iterable[Event] = True,
        on_repair: Callable[[int], object] | None = None,
    ) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        events, known = [on] if isinstance(on, str) else list(on), typing.get_args(Event)
        if not events or any(event not in known for event in events):
            raise ValueError(f"`on` takes one or more of {', '.join(known)}, not {on!r}")
        if every is not None and check_count("every", every, least=1) and "line" not in events:
            raise ValueError('`every` is only for on="line"')
        check_count("max_retries", max_retries)
        held = (events if hold else []) if isinstance(hold, bool) else list(hold)
        if not {*held} <= {*events}:
            raise ValueError(f"`hold` takes a bool, or a list of some of `on`, not {hold!r}")
        self._settings = callback, events, max_retries, every, held, on_repair

    @property
    def repairs(self) -> int:
        """How many verdicts have changed the text."""
        return self._watch.repairs

    @property
    def retries_left(self) -> int:
        return self._watch.retries_left

    def __enter__(self) -> "watch":
        self._session = session = current()
        self._watch = Watch(session, _new_reader, *self._settings)
        session.watches.append(self._watch)
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        try:
            if kind is None:  # the last text may have been forced, and no generation has ended it
                self._watch.look(None, Stop("eos", True), ends=not self._session.cut_short)
        finally:
            self._session.watches.remove(self._watch)


def _new_reader() -> replies.ReplyReader:
    state, markers = thinking(), reasoning()
    is_implied = markers is not None and markers.start == "implied"
    thinks = state == "open" or (state == "due" and is_implied)

    def tools() -> list[dict[str, Any]]:
        return [] if conversation().tool_choice == "none" else conversation().tools

    return replies.ReplyReader(current().vocabulary, thinks, tools)

"""Reading one call's name and arguments, as vLLM's parser for its format does. Nothing raises."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_aici.generation.grammars import xml_arguments
from vllm_aici.generation.replies.call_formats import CallFormat
from vllm_aici.generation.replies.tools import Tools

RECIPIENT = re.compile(rb"to=(?:functions\.)?(?P<name>[^\s<]+)")
_SPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder().raw_decode


class Span(NamedTuple):
    """A place in the reply's bytes. A JSON string's span has its quotation marks."""

    start: int
    end: int
    is_json: bool = False


class Call(NamedTuple):
    name: str  # empty if it cannot be read
    arguments: dict[str, Any] | None  # None unless they are an object
    raw: str  # the text of the arguments
    start: int
    end: int
    name_span: Span
    arguments_span: Span
    spans: dict[str, Span]  # of each argument's value


def spell_value(span: Span, value: Any) -> str:
    """`value`, as it must be written to take the place of `span`."""
    is_plain = isinstance(value, str) and not span.is_json
    return value if is_plain else json.dumps(value, ensure_ascii=False)


class CallText:
    """The text of a call, which begins at the offset `start` of a reply."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data = data
        self._chars = data.decode("latin-1")  # so that the JSON decoder's offsets count bytes
        self._start = start

    def read(self, form: CallFormat, start: int, end: int, tools: Tools) -> list[Call]:
        """The calls in the body, `data[start:end]`. There are none if it is only prose."""
        self._chars = self._chars[:end]
        if form.body == "harmony":
            recipient = RECIPIENT.search(self._data, 0, start)
            assert recipient
            return [self._with_json(Span(*recipient.span("name")), start)]
        start = self._skip(start)
        if form.body == "list" and self._chars.startswith("[", start):
            with suppress(ValueError, RecursionError):
                items = [item for _, item in self._members(start)]
                return [self._envelope(item.start)._replace(**self._edges(item)) for item in items]
            return [self.unreadable(start)]
        if form.body in ("envelope", "list"):
            return [self._envelope(start)] if self._chars.startswith("{", start) else []

        if form.head and (head := self._data.find(form.head.encode(), start, end)) >= 0:
            start = head + len(form.head.encode())
        style = xml_arguments.STYLES.get(form.style)
        ends = [form.name_end or (style.before_key if style else "")] + ["{"] * (not form.closer)
        found = re.compile("|".join(map(re.escape, ends)).encode()).search(self._data, start, end)
        name_end = found.start() if found else end
        name = Span(start, start + len(self._data[start:name_end].rstrip()))
        after = found.end() if found and found[0].decode() == form.name_end else name_end
        if not found and b" " in self._data[name.start : name.end]:
            return []
        if style is None:
            return [self._with_json(name, after, form.tail, may_trail=not form.closer)]
        arguments, spans = {}, {}
        schema = tool.schema if (tool := tools.get(self._text(name))) else {}
        for each in xml_arguments.Arguments(schema, style).read(self._data[after:end]):
            arguments[each.key] = each.value
            is_json = not isinstance(each.value, str)
            spans[each.key] = Span(after + each.start, after + each.end, is_json)
        return [self._call(self._text(name), name, Span(after, end), arguments, spans)]

    def unreadable(self, start: int) -> Call:
        return self._call("", Span(start, start), Span(start, len(self._chars)), None, {})

    def _envelope(self, start: int) -> Call:
        """The name is kept even where the JSON breaks later on."""
        members: dict[str | None, Span] = {}
        try:
            for key, span in self._members(start):
                members[key] = span
            is_whole = "arguments" in members
        except (ValueError, RecursionError):
            is_whole = False
        where = members.get("name", Span(start, start))
        name = name if where.is_json and isinstance(name := self._value(where), str) else ""
        if not is_whole:
            return self._call(name, where, Span(start, len(self._chars)), None, {})
        arguments = members["arguments"]
        return self._call(name, where, arguments, *self._object(arguments.start))

    def _with_json(self, name: Span, start: int, tail: str = "", may_trail: bool = False) -> Call:
        start, end = self._skip(start), len(self._chars.removesuffix(tail).rstrip(" \t\r\n"))
        span = Span(start, max(start, end), is_json=True)
        with suppress(ValueError, RecursionError):
            if (closed := _decode(self._chars, start)[1]) == end or may_trail:
                span = span._replace(end=closed)
                return self._call(self._text(name), name, span, *self._object(start))
        return self._call(self._text(name), name, span, {} if start >= end else None, {})

    def _object(self, start: int) -> tuple[dict[str, Any] | None, dict[str, Span]]:
        if not self._chars.startswith("{", start):
            return None, {}
        spans = {key or "": span for key, span in self._members(start)}
        return {key: self._value(span) for key, span in spans.items()}, spans

    def _members(self, start: int) -> Iterator[tuple[str | None, Span]]:
        """The keys and values of the object at `start`, or the items of the array."""
        closer = {"{": "}", "[": "]"}.get(self._chars[start : start + 1], "")
        at = self._skip(start + 1)
        while closer and not self._chars.startswith(closer, at):
            key = None
            if closer == "}":
                end = _decode(self._chars, at)[1]
                key, at = str(self._value(Span(at, end))), self._skip(self._skip(end) + 1)
            end = _decode(self._chars, at)[1]
            yield key, Span(at, end, is_json=True)
            at = self._skip(end)
            at = self._skip(at + 1) if self._chars.startswith(",", at) else at
        _decode(self._chars, start)  # which is strict about the commas and colons

    def _call(
        self, name: str, where: Span, span: Span, arguments: Any, spans: dict[str, Span]
    ) -> Call:
        def placed(span: Span) -> Span:
            return Span(self._start + span.start, self._start + span.end, span.is_json)

        start, end = self._start, self._start + len(self._data)
        spans = {key: placed(each) for key, each in spans.items()}
        raw = self._text(span)
        return Call(name, arguments, raw, start, end, placed(where), placed(span), spans)

    def _edges(self, span: Span) -> dict[str, Any]:
        return {"start": self._start + span.start, "end": self._start + span.end}

    def _text(self, span: Span) -> str:
        return self._data[span.start : span.end].decode(errors="replace")

    def _value(self, span: Span) -> Any:
        return json.loads(self._text(span))

    def _skip(self, at: int) -> int:
        return _SPACE.match(self._chars, at).end()  # type: ignore[union-attr]

"""The guard against an edit whose old text is not quite what the file has."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict
from pyaici.guards.history import Message, before_call, exchanges, text_of
from pyaici.guards.spans import nearest_span

QUOTING = ("old_string", "old_str")
_PATHS = "file_path", "path", "filepath", "filePath", "filename", "file", "target_file"
_CONTENTS = "content", "contents", "file_text", "text"
_NUMBERED = re.compile(r" *(\d{1,7})(?:\t|→|: |\| |[:|]|$)")


class ExactEdits(Guard):
    name = "exact-edits"
    on = ("call",)

    def __init__(self, arguments: Iterable[str] = QUOTING) -> None:
        self._names = tuple(arguments)
        self._due: list[aici.Replace] = []  # a verdict replaces one argument

    def __call__(self, reply: aici.Reply) -> Verdict:
        call = reply.call
        arguments = call.arguments if call else None
        if arguments and not self._due and _first_text(arguments, self._names):
            mended = mend(before_call(reply), arguments, self._names)
            reason = "the old text is not quite in the file"
            self._due = [
                aici.Replace(text, at=name, reason=reason) for name, text in mended.items()
            ]
        return self._due.pop() if self._due else None


def mend(
    messages: Sequence[Message], arguments: Mapping[str, Any], names: Sequence[str] = QUOTING
) -> dict[str, str]:
    """The arguments that are certainly wrong, with what they should be."""
    if (name := _first_text(arguments, names)) is None:
        return {}
    quote, new_name = arguments[name], _counterpart(name)
    if not quote.strip() or not (file := last_shown(messages, _path_in(arguments), names)):
        return {}
    bare = _without_numbers(quote)
    # The model may know another part of the file from an earlier message.
    shown = (_plain(message) for message in messages if message.get("role") != "assistant")
    if quote in file or (bare == quote and any(quote in text for text in shown)):
        return {}
    span = bare if file.count(bare) == 1 else nearest_span(file, bare)
    new = arguments.get(new_name)
    if span is None or span == new or file.count(span) != 1:
        return {}  # if it is the new text, the edit has been made already
    if not isinstance(new, str):
        return {name: span}
    following = _following(bare, span, new if bare == quote else _without_numbers(new))
    return {name: span} | ({new_name: following} if following != new else {})


def last_shown(messages: Sequence[Message], path: str | None, names: Sequence[str]) -> str:
    """The file as the conversation last showed it, with the edits that were made since."""
    pasted = (
        text_of(message)
        for message in reversed(messages)
        if message.get("role") == "user" and (path is None or path in text_of(message))
    )
    # A file that the user pasted counts until a tool shows it.
    file = next(pasted, "")
    for _, arguments, result, _ in exchanges(messages):
        if not isinstance(arguments, dict) or not (path is None or _mentions(arguments, path)):
            continue
        name = _first_text(arguments, names)
        contents = [arguments[key] for key in _CONTENTS if isinstance(arguments.get(key), str)]
        if name is not None:
            old, new = arguments[name], str(arguments.get(_counterpart(name), ""))
            if old and (arguments.get("replace_all") or file.count(old) == 1):
                file = file.replace(old, new)
        elif contents and _path_in(arguments) == path:
            file = contents[0]
        else:
            # Any other call may have changed the file, so only its result can be trusted.
            file = _without_numbers(_unwrapped(result or ""))
    return file


def _first_text(arguments: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if isinstance(arguments.get(name), str)), None)


def _counterpart(name: str) -> str:
    return name.replace("old", "new") if "old" in name else ""


def _path_in(arguments: Mapping[str, Any]) -> str | None:
    return arguments[key] if (key := _first_text(arguments, _PATHS)) else None


def _mentions(arguments: Mapping[str, Any], path: str) -> bool:
    """By its path, relative or not, or in a command by its name."""
    if (own := _path_in(arguments)) is not None:
        first, second = (f"/{each.removeprefix('./').lstrip('/')}" for each in (own, path))
        return first.endswith(second) or second.endswith(first)
    name = re.escape(path.rpartition("/")[2])
    return any(re.search(rf"(?<![\w.-]){name}(?![\w.-])", str(v)) for v in arguments.values())


def _plain(message: Message) -> str:
    return _without_numbers(_unwrapped(text_of(message)))


def _unwrapped(result: str) -> str:
    """Some tools answer in JSON, with the file as its one string of several lines."""
    try:
        value = json.loads(result) if result.startswith(("{", '"')) and "\\n" in result else None
    except (ValueError, RecursionError):
        return result
    values = value.values() if isinstance(value, dict) else [value]
    texts = [text for text in values if isinstance(text, str) and "\n" in text]
    return texts[0] if len(texts) == 1 and "\n" not in result.strip() else result


def _without_numbers(text: str) -> str:
    """If most lines are numbered in order, those alone, without their numbers."""
    lines = text.split("\n")
    numbered = [match for line in lines if (match := _NUMBERED.match(line))]
    steps = sum(int(b[1]) == int(a[1]) + 1 for a, b in pairwise(numbered))
    if 2 * len(numbered) < sum(map(bool, lines)) or 2 * steps < len(numbered) - 1:
        return text
    if not any(match.string[match.end() :] for match in numbered):
        return text  # a column of numbers
    # A space after the separator belongs to it only if every line has one.
    is_tight = any(match[0][-1] in ":|" and match.string[match.end() :] for match in numbered)
    rests = (m.string[m.end() - (is_tight and m[0].endswith(" ")) :] for m in numbered)
    return "\n".join(rests) + "\n" * text.endswith("\n")


def _following(quote: str, span: str, new: str) -> str:
    """`new` repeats the quote's slips in the lines that it keeps, and in its indentation."""
    wrong, right = ([line for line in text.split("\n") if line.strip()] for text in (quote, span))
    if len(wrong) != len(right):
        return new
    lines = dict(zip(wrong, right, strict=True))
    pairs = {(_indent(line), _indent(fixed)) for line, fixed in lines.items()}
    indents = dict(pairs)
    own = {_indent(line) for line in new.split("\n") if line.strip() and line not in lines}
    # Indentation that the file has too may be meant as it stands.
    if len(indents) < len(pairs) or not own <= indents.keys() or own <= {*indents.values()}:
        indents = {}

    def mended(line: str) -> str:
        indent = _indent(line)
        if line in lines or not line.strip():
            return lines.get(line, line)
        return indents.get(indent, indent) + line[len(indent) :]

    return "\n".join(map(mended, new.split("\n")))


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]

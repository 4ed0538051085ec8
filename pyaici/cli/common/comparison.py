"""What `aici compare` finds, as text, as JSON and as a page."""

import difflib
import html
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from pyaici.batches.records import Tally
from pyaici.cli.common.terminal import harmless

_SHOWN = 10  # differences, on a terminal
_CONTEXT_CHARS, _SHOWN_CHARS = 30, 200
_MAX_DIFFED_WORDS = 2000  # difflib takes quadratic time

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px system-ui }}
table {{ border-collapse: collapse; margin: 1em 0 }}
th, td {{ border: 1px solid #8886; padding: .3em .6em; text-align: left; vertical-align: top }}
td {{ white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: isolate }}
.pairs {{ table-layout: fixed; width: 100% }}
del {{ background: #f004 }} ins {{ background: #0b04; text-decoration: none }}
</style>
<h1>{title}</h1>
"""


class Reply(msgspec.Struct):
    text: str = ""
    reasoning: str = ""
    calls: list[str] = []
    finish_reason: str = ""
    tokens: int = 0
    warnings: list[str] = []
    error: str = ""

    @property
    def shown(self) -> str:
        parts = [
            self.reasoning and f"[thinking] {self.reasoning}\n",
            self.text,
            *(f"\n[call] {call}" for call in self.calls),
            "\n[cut at the limit]" * (self.finish_reason == "length"),
            self.error and f"[failed] {self.error}",
        ]
        return "".join(parts)

    def is_right(self, expected: Any) -> bool:
        """As JSON if both are that, and otherwise as text, space at the ends aside."""
        if self.error or self.finish_reason == "length":
            return False
        return _canonical(parsed(self.text.strip())) == _canonical(parsed(_stripped(expected)))


class Pair(msgspec.Struct, rename={"controlled": "with"}):
    row: str
    input: Any
    without: Reply
    controlled: Reply
    expected: Any = None

    @property
    def is_same(self) -> bool:
        """Two failures are no reply, so they are not the same one."""
        first, second = self.without, self.controlled
        parts = ((r.text, r.reasoning, r.calls, r.finish_reason) for r in (first, second))
        return not (first.error or second.error) and next(parts) == next(parts)


class Side(msgspec.Struct):
    right: int | None = None
    cut: int = 0
    failed: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Totals:
    def __init__(self, program: str, has_expected: bool) -> None:
        self.program = program
        self.rows = self.same = 0
        self.sides = [Side(right=0 if has_expected else None) for _ in range(2)]
        self.warnings = Tally()

    def add(self, pair: Pair) -> None:
        self.rows += 1
        self.same += pair.is_same
        for side, reply in zip(self.sides, (pair.without, pair.controlled), strict=True):
            side.cut += reply.finish_reason == "length"
            side.failed += bool(reply.error)
            side.tokens += reply.tokens
            if side.right is not None:
                side.right += reply.is_right(pair.expected)
        for warning in pair.controlled.warnings:
            self.warnings.add(warning)

    @property
    def headline(self) -> str:
        return f"{self.same} of {self.rows} replies are the same with {self.program} as without"

    def table(self) -> list[list[str]]:
        def cells(side: Side) -> dict[str, str]:
            right = {} if side.right is None else {"Right": f"{side.right} of {self.rows}"}
            counts = {"Cut at the limit": side.cut, "Failed": side.failed, "Tokens": side.tokens}
            return (
                right | {k: str(n) for k, n in counts.items()} | {"Time": f"{side.seconds:.2f} s"}
            )

        without, controlled = map(cells, self.sides)
        return [["", "Without", "With"], *([k, without[k], controlled[k]] for k in without)]


def parsed(value: Any) -> Any:
    """The value that a text spells as JSON, if it does."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        return value


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else msgspec.to_builtins(value)


def _canonical(value: Any) -> Any:
    """For comparing. Python takes `true` for 1, and JSON does not."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return isinstance(value, bool), value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _common_length(first: Iterable[str], second: Iterable[str]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def as_text(totals: Totals, differences: Iterable[Pair]) -> Iterator[str]:
    lines = []
    for pair in itertools.islice(differences, _SHOWN):
        texts = pair.without.shown, pair.controlled.shown
        start = 0 if pair.without.error else max(0, _common_length(*texts) - _CONTEXT_CHARS)
        lines.append(pair.row.replace("\n", "\\n"))
        for label, text in zip(("without", "with"), texts, strict=True):
            end = start + _SHOWN_CHARS
            excerpt = "…" * bool(start) + text[start:end] + "…" * (len(text) > end)
            lines.append(f"  {label:>7}: {excerpt!r}")
    if (more := totals.rows - totals.same - _SHOWN) > 0:
        lines.append(f"{more} more differ; --html and --json have them all")
    lines += [""] * bool(lines) + [totals.headline]
    lines += [f"{name:<18}{first:>14}{second:>14}" for name, first, second in totals.table()]
    lines += [f"{count} warned: {text}" for text, count in totals.warnings.most_common()]
    yield harmless("\n".join(lines)) + "\n"


def as_json(totals: Totals, differences: Iterable[Pair]) -> Iterator[str]:
    head = {"program": totals.program, "rows": totals.rows, "same": totals.same}
    head |= {"without": totals.sides[0], "with": totals.sides[1], "warnings": dict(totals.warnings)}
    yield _ascii(head)[:-1] + ', "differences": ['
    for number, pair in enumerate(differences):
        yield "," * bool(number) + "\n" + _ascii(pair)
    yield "]}\n"


def _ascii(value: Any) -> str:
    """No terminal obeys it, and every pipe can carry it."""
    return json.dumps(msgspec.to_builtins(value))


def as_html(totals: Totals, differences: Iterable[Pair]) -> Iterator[str]:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>\n"

    head, *body = totals.table()
    yield _PAGE.format(title=_escaped(totals.headline))
    yield "<table>" + row("th", head) + "".join(row("td", cells) for cells in body) + "</table>\n"
    for text, count in totals.warnings.most_common():
        yield f"<p>{count} warned: {_escaped(text)}</p>\n"
    has_expected = totals.sides[0].right is not None
    names = ["Row", "Input", "Without", "With"] + ["Expected"] * has_expected
    yield '<table class="pairs">' + row("th", names)
    for pair in differences:
        cells = [_escaped(pair.row), _escaped(_as_text(pair.input))]
        cells += _marked(pair.without.shown, pair.controlled.shown)
        yield row("td", cells + [_escaped(_as_text(pair.expected))] * has_expected)
    yield "</table></html>\n"


def _escaped(text: str) -> str:
    return html.escape(harmless(text))


def _marked(before: str, after: str) -> list[str]:
    """Both texts as HTML, with the words marked that the other lacks."""
    old, new = (re.findall(r"\w+|\W", text) for text in (before, after))
    changes: Iterable[tuple[str, int, int, int, int]]
    if max(len(old), len(new)) <= _MAX_DIFFED_WORDS:
        changes = difflib.SequenceMatcher(None, old, new).get_opcodes()
    else:
        same = _common_length(old, new)
        changes = [("equal", 0, same, 0, same), ("replace", same, len(old), same, len(new))]
    marked = ["", ""]
    for kind, old_start, old_end, new_start, new_end in changes:
        parts = old[old_start:old_end], new[new_start:new_end]
        for side, (tag, words) in enumerate(zip(("del", "ins"), parts, strict=True)):
            text = _escaped("".join(words))
            marked[side] += text if kind == "equal" or not text else f"<{tag}>{text}</{tag}>"
    return marked

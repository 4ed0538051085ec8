"""A report in each output format. Labels, model names and errors stay text in all of them."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial

import msgspec

from aici_bench.measure import Row

Cell = str | float | None
_NUMBERS = {"repeats": "INTEGER"} | dict.fromkeys(
    ("value", "baseline_value", "figure", "low", "high"), "DOUBLE PRECISION"
)


class Report(msgspec.Struct, frozen=True):
    backend: str
    started: str
    label: str
    setup: dict[str, str]  # versions, hardware and settings
    rows: list[Row]


def as_markdown(report: Report, goals: bool = True) -> str:
    facts = {"back end": report.backend, "label": report.label, "started": report.started}
    lines = [f"- {k}: {_inline(v)}" for k, v in (facts | report.setup).items() if v]
    last = ["Goal", "Verdict"] if goals else ["Note"]
    columns = ["Measure", "Ours", "Baseline", "Figure (range)", *last]
    lines += ["", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for row in report.rows:
        if not goals and row.verdict == "not measured":
            continue
        verdict = ": ".join(filter(None, [row.verdict, row.note]))
        cells = [
            row.measure,
            _quantity(row.value, row.unit),
            row.baseline and f"{_quantity(row.baseline_value, row.unit)} ({row.baseline})",
            _figure(row),
            *([row.goal, verdict] if goals else [verdict if row.figure is None else row.note]),
        ]
        lines.append(f"| {' | '.join(map(_inline, cells))} |")
    return "\n".join(lines) + "\n"


def as_json(report: Report) -> str:
    return msgspec.json.format(msgspec.json.encode(report).decode()) + "\n"


def as_json_lines(report: Report) -> str:
    records = [record | {"setup": report.setup} for record in _records(report)]
    return msgspec.json.Encoder().encode_lines(records).decode()


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_columns())
    writer.writerows(map(_not_a_formula, record.values()) for record in _records(report))
    return text.getvalue()


def as_sql(report: Report) -> str:
    """Standard SQL, in which a backslash is an ordinary character."""
    names = ", ".join(f'"{name}"' for name in _columns())
    types = ", ".join(f'"{name}" {_NUMBERS.get(name, "TEXT")}' for name in _columns())
    lines = [f"CREATE TABLE IF NOT EXISTS aici_bench ({types});"]
    for record in _records(report):
        values = ", ".join(map(_literal, record.values()))
        lines.append(f"INSERT INTO aici_bench ({names}) VALUES ({values});")
    return "\n".join(lines) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "markdown": as_markdown,
    "figures": partial(as_markdown, goals=False),
    "csv": as_csv,
    "json": as_json,
    "jsonl": as_json_lines,
    "sql": as_sql,
}


def printable(text: str) -> str:
    """One line, with nothing that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def _columns() -> list[str]:
    return ["backend", "started", "label", *Row.__struct_fields__, "setup"]


def _records(report: Report) -> list[dict[str, Cell]]:
    """Rows that each stand alone, so that the output of several runs can be joined."""
    setup = msgspec.json.encode(report.setup).decode()
    run = report.backend, report.started, report.label
    cells = ([*run, *msgspec.structs.astuple(row), setup] for row in report.rows)
    return [dict(zip(_columns(), row, strict=True)) for row in cells]


def _quantity(number: float | None, unit: str) -> str:
    return "" if number is None else f"{_number(number)} {unit}"


def _number(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _figure(row: Row) -> str:
    if row.figure is None or row.low is None or row.high is None:
        return ""
    sign = "+" if row.comparison == "difference" and row.figure >= 0 else ""
    unit = "×" if row.comparison == "ratio" else f" {row.unit}"
    spread = f" ({_number(row.low)} to {_number(row.high)})" if row.low < row.high else ""
    return f"{sign}{_number(row.figure)}{unit}{spread}"


def _inline(text: str) -> str:
    # An underscore inside a word means nothing to Markdown.
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _not_a_formula(cell: Cell) -> Cell:
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def _literal(cell: Cell) -> str:
    if isinstance(cell, str):
        # SQL has no way to spell NUL, and its shells cut a line there.
        return "'" + cell.replace("\0", "\ufffd").replace("'", "''") + "'"
    return "NULL" if cell is None else repr(cell)

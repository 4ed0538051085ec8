import csv
import io
import json
import sqlite3

import pytest

from aici_bench.formats import FORMATS, Report
from aici_bench.measure import Trials, at_least, at_most

NASTY = [
    "'); DROP TABLE aici_bench; --",
    'a,"b"\r\nc\\',
    '=HYPERLINK("x")',
    " @SUM(A1)",
    "<script>|`x`|[a](b) _c_\x1b[2J\u2028é",
]


def trials(repeats=3):
    return Trials("demo", repeats, lambda text: None)


def report(text="text"):
    rows = trials()
    rows.add("Time", "ms", [2, 9, 4], ("loop", [4, 10, 16]), goal=at_most(0.5))
    rows.add("Step", "ms", [9, 9.5, 9], ("plain", [10, 10, 10]), "difference", at_least(0))
    rows.fail("Broken", text)
    return Report("live", "2026-01-01T00:00:00Z", text, {"model": text}, rows.rows)


def test_arms_take_turns_to_go_first():
    order = []
    results = trials(4).interleave({n: lambda n=n: order.append(n) or len(order) for n in "abc"})
    assert "".join(order) == "abc" + "bca" + "cab" + "abc"
    assert results["a"] == [1, 6, 8, 10]


def test_a_figure_is_the_median_of_paired_trials():
    ratio, difference, _ = report().rows
    assert (ratio.value, ratio.baseline_value) == (4, 10)
    assert (ratio.figure, ratio.low, ratio.high, ratio.verdict) == (0.5, 0.25, 0.9, "met")
    assert (difference.figure, difference.high, difference.verdict) == (-1, -0.5, "missed")


def test_figures_have_no_goals():
    assert FORMATS["figures"](report()).splitlines()[-3:] == [
        "| Time | 4 ms | 10 ms (loop) | 0.5× (0.25 to 0.9) |  |",
        "| Step | 9 ms | 10 ms (plain) | -1 ms (-1 to -0.5) |  |",
        "| Broken |  |  |  | failed: text |",
    ]


def test_markdown():
    assert FORMATS["markdown"](report()).splitlines()[-3:] == [
        "| Time | 4 ms | 10 ms (loop) | 0.5× (0.25 to 0.9) | at most 0.5 | met |",
        "| Step | 9 ms | 10 ms (plain) | -1 ms (-1 to -0.5) | at least 0 | missed |",
        "| Broken |  |  |  |  | failed: text |",
    ]


def test_markdown_escapes_text():
    last = FORMATS["markdown"](report(NASTY[-1])).splitlines()[-1]
    assert last.endswith(r"failed: \<script\>\|\`x\`\|\[a\](b) \_c\_ \[2J é |")


@pytest.mark.parametrize("text", NASTY)
def test_sql_keeps_text_and_appends(text):
    database = sqlite3.connect(":memory:")
    database.executescript(2 * FORMATS["sql"](report(text)))
    rows = database.execute("SELECT label, note, figure, setup FROM aici_bench").fetchall()
    assert [row[:3] for row in rows] == 2 * [(text, "", 0.5), (text, "", -1), (text, text, None)]
    assert json.loads(rows[0][3]) == {"model": text}


@pytest.mark.parametrize("text", NASTY)
def test_csv_keeps_text_and_defuses_formulas(text):
    rows = list(csv.DictReader(io.StringIO(FORMATS["csv"](report(text)), newline="")))
    expected = f"'{text}" if text.strip()[0] in "=@" else text
    assert [row["label"] for row in rows] == 3 * [expected]
    assert [row["figure"] for row in rows] == ["0.5", "-1.0", ""]


@pytest.mark.parametrize("text", NASTY)
def test_json_and_json_lines_agree(text):
    document = json.loads(FORMATS["json"](report(text)))
    lines = FORMATS["jsonl"](report(text)).split("\n")[:-1]
    rows = document.pop("rows")
    assert document["label"] == text
    assert list(map(json.loads, lines)) == [document | row for row in rows]

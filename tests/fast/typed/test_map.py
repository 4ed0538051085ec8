"""`aici map` on files of each kind, against a model that repeats its first line in capitals."""

import csv
import datetime
import hashlib
import json
import stat
import sys
from functools import partial

import pyarrow as pa
import pytest
from pyarrow import parquet

from pyaici import cli
from pyaici.batches.inputs import format_of, read_rows
from pyaici.batches.outputs import Output
from pyaici.batches.records import Answer, Item
from pyaici.batches.runner import run_batch

PROGRAMS = """
import pydantic, pyaici, pyaici.server as aici

@pyaici.program
async def loud(text: str, times: int = 1) -> dict:
    if text == "bad":
        raise ValueError("a bad text")
    await aici.FixedTokens(text + "\\n")
    return {"loud": times * await aici.gen_text(max_tokens=40), "length": -len(text)}

class Point(pydantic.BaseModel):
    x: int
    y: int

@pyaici.program
async def total(point: Point) -> int:
    return point.x + point.y
"""
ECHO = """
import pyaici.server as aici
async def main():
    aici.FixedTokens("never awaited")
    await aici.gen_text(max_tokens=99)
aici.start(main())
"""


@pytest.fixture
def run(scripted, tmp_path, monkeypatch, capsys):
    """Gives the exit status, how many runs the server saw, and the summary."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.delitem(sys.modules, "shouting", raising=False)
    (tmp_path / "shouting.py").write_text(PROGRAMS)
    (tmp_path / "echo.py").write_text(ECHO)

    def run(*arguments):
        before = len(scripted.bodies)
        status = cli.main(["map", *map(str, arguments)])
        return status, len(scripted.bodies) - before, capsys.readouterr().err

    return run


def rows_of(path):
    return [row.value for row in read_rows(path)]


def write(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader(), writer.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("source", "target"), [("csv", "parquet"), ("parquet", "jsonl"), ("jsonl", "csv")]
)
def test_a_second_run_does_only_what_is_new_changed_or_failed(run, tmp_path, source, target):
    source, target = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
    command = "shouting.py:loud", source, "-o", target, "--id", "id"

    def table(texts):
        write(
            source, [{"id": f"00{n}", "text": text, "error": "mine"} for n, text in texts.items()]
        )

    table({1: "ab", 2: "bad", 3: 'c,"é"', 4: "ab", 5: "gone"})
    status, runs, summary = run(*command)
    assert (status, runs) == (1, 5) and "4 done, 1 failed" in summary
    assert "1 failed: ValueError: a bad text" in summary
    table({6: "new", 1: "ab", 2: "good", 3: 'c,"é"', 4: "ab"})
    status, runs, summary = run(*command)
    assert (status, runs) == (0, 2) and "1 earlier results were dropped" in summary
    rows = rows_of(target)
    assert [(row["id"], row.get("result.loud") or row["result"]["loud"]) for row in rows] == [
        *[("006", "NEW"), ("001", "AB"), ("002", "GOOD"), ("003", 'C,"é"'), ("004", "AB")]
    ]
    assert {row["input.error"] for row in rows} == {"mine"}
    assert run(*command)[:2] == (0, 0) and rows_of(target) == rows
    assert not list(tmp_path.glob(".*"))


def test_a_folder_with_its_output_inside(run, tmp_path):
    (folder := tmp_path / "texts" / "sub").mkdir(parents=True)
    for name, text in {"b.txt": "b", "../a.md": "\ufeffa", ".hidden": "c"}.items():
        (folder / name).write_text(text, encoding="utf-8")
    for runs in 2, 0:
        assert run("shouting.py:loud", "texts", "-o", "texts/out.csv")[:2] == (0, runs)
    rows = rows_of(tmp_path / "texts/out.csv")
    assert [(row["file"], row["result.loud"]) for row in rows] == [
        ("a.md", "A"),
        ("sub/b.txt", "B"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "text,times\na b,2\nc,\n",
        "\ufeffText ;Times;\r\na b;2;\r\n;;\r\nc\r\n",
        'times, text\n2, "a b"\n, c\n',
        'sep=|\n"times"|"text"\n\n2|a b\n|c',
    ],
)
def test_csv_as_people_save_it(run, tmp_path, text):
    (tmp_path / "in.csv").write_bytes(text.encode())
    assert run("shouting.py:loud", "in.csv", "-o", "out.jsonl")[0] == 0
    assert [row["result"]["loud"] for row in rows_of(tmp_path / "out.jsonl")] == ["A BA B", "C"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"id,body\n1,a\n", "line 2, has no column 'text'; it has 'id', 'body'. Name it with"),
        (b"id,text\n1,a\n1,b\n", "line 3, has the id '1', as an earlier row does"),
        (b"id,text\n1,a, b\n", "line 2, has a value in column 3"),
        (b'id,text\n1,"a\n2,b\n', "not valid CSV"),
        (b"id,text,text\n1,a,b\n", "names the column 'text' twice"),
        (b"id,text\n1,\xe9\n", "save it as UTF-8"),
    ],
)
def test_a_bad_table_is_named_before_any_work(run, tmp_path, data, cause):
    (tmp_path / "in.csv").write_bytes(data)
    status, runs, message = run("shouting.py:loud", "in.csv", "-o", "out.csv", "--id", "id")
    assert (status, runs) == (1, 0) and cause in message


def test_a_row_can_be_one_object_and_parquet_keeps_its_types(run, tmp_path):
    day = datetime.date(2026, 1, 2)
    table = pa.table({"day": [day], "x": pa.array([2], pa.int8()), "y": [3]})
    parquet.write_table(table, "in.parquet")
    assert run("shouting.py:total", "in.parquet", "-o", "out.parquet", "--id", "day")[0] == 0
    written = parquet.read_table("out.parquet")
    assert written.select(table.column_names) == table and written["result"].to_pylist() == [5]


def test_a_cut_reply_is_an_error_and_warnings_show(run, tmp_path):
    write(tmp_path / "in.jsonl", ["ab\n", "a long line\n"])
    command = "echo.py", "in.jsonl", "-o", "out.jsonl", "--arg", "", "--max-tokens"
    status, _, summary = run(*command, 5)
    whole, cut = rows_of(tmp_path / "out.jsonl")
    assert status == 1 and "was cut" in cut["error"] and whole["text"] == "AB"
    assert "await" in whole["warnings"][0] and "1 warned: " in summary
    assert run(*command, 50)[:2] == (0, 1)


def test_a_file_of_format_1_is_resumed(run, client, tmp_path):
    module = client.upload(tmp_path / "echo.py").module_id
    digest = hashlib.sha256(json.dumps([module, "", {"max_tokens": 9}]).encode()).hexdigest()[:12]
    old = {"index": 0, "input": "a\n", "program": digest, "result": [1], "text": "from before"}
    write(tmp_path / "out.jsonl", [old])
    write(tmp_path / "in.jsonl", ["b\n", "a\n"])
    assert run("echo.py", "in.jsonl", "-o", "out.jsonl", "--arg", "", "-t", 9)[:2] == (0, 1)
    new, kept = rows_of(tmp_path / "out.jsonl")
    assert new["text"] == "B" and kept == old | {"index": 1, "program": new["program"]}


def batch(path, results, seen=None):
    """Write `results`, one for each input, with no server. An exception among them is raised."""

    def engine(inputs):
        for tag, number in inputs:
            if isinstance(result := results[number], BaseException):
                raise result
            if seen is not None:
                seen.append(number)
            yield tag, Answer(result)

    items = partial(map, Item, range(len(results)))
    run_batch(engine, items, ["p"], Output(path, format_of(path)), False)
    return rows_of(path)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_private_file_behind_a_link_stays_so_and_a_crash_loses_nothing(tmp_path, suffix):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / f"link.{suffix}").symlink_to(real)
    with pytest.raises(SystemExit):
        batch(link, ["a", "b", SystemExit()])
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    rows = batch(link, ["x", "x", "c"], seen := [])
    assert seen == [2] and [row["result"] for row in rows] == ["a", "b", "c"]
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_formula_stays_text(tmp_path):
    results = ["=1+1", " @a", "-2+3", "+A1", "\tx", -5, "-1.5e3", "a=b"]
    expected = ["'=1+1", "' @a", "'-2+3", "'+A1", "'\tx", "-5", "-1.5e3", "a=b"]
    for _ in range(2):
        assert [row["result"] for row in batch(tmp_path / "out.csv", results)] == expected


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([1] * 1024 + [0.5], [1.0] * 1024 + [0.5]),
        ([1] * 1024 + ["a"], ["1"] * 1024 + ["a"]),
        ([[{}], []], ["[{}]", "[]"]),
        ([1 << 70], [str(1 << 70)]),
        ([{str(n): n} for n in range(300)], None),
    ],
    ids=["numbers", "mixed", "empty objects", "huge", "maps"],
)
def test_parquet_takes_results_of_any_shape(tmp_path, results, expected):
    column = [row["result"] for row in batch(tmp_path / "out.parquet", results)]
    if expected is None:
        column = [{k: v for k, v in cell.items() if v is not None} for cell in column]
    assert column == (expected or results)


def test_times_in_nanoseconds_as_pandas_writes_them(run, tmp_path):
    kind = pa.timestamp("ns", "UTC")

    def table(nanoseconds):
        at, visits = pa.array([nanoseconds], kind), pa.list_(pa.struct({"at": kind}))
        return pa.table({"text": ["a"], "at": at, "visits": pa.array([[{"at": 2000}]], visits)})

    parquet.write_table(table(1000), "in.parquet")
    assert run("shouting.py:loud", "in.parquet", "-o", "out.parquet")[:2] == (0, 1)
    assert parquet.read_table("out.parquet", columns=["text", "at", "visits"]) == table(1000)
    parquet.write_table(table(1001), "in.parquet")
    status, _, said = run("shouting.py:loud", "in.parquet", "-o", "out.parquet")
    assert status == 1 and "in.parquet has times finer than a microsecond in 'at'" in said


def test_a_float_that_json_lacks_keeps_its_name_in_csv(run, tmp_path):
    write(tmp_path / "in.parquet", [{"text": "a", "x": float(x)} for x in ("nan", "inf", "0.5")])
    run("shouting.py:loud", "in.parquet", "-o", "out.csv")
    assert [row["x"] for row in rows_of(tmp_path / "out.csv")] == ["nan", "inf", "0.5"]


@pytest.mark.parametrize(("source", "output"), [("in.xlsx", "out.csv"), ("in.csv", "out.XLSX")])
def test_a_workbook_is_refused_before_any_run(run, tmp_path, source, output):
    (tmp_path / source).write_text("text\none\n")
    status, runs, error = run("shouting.py:loud", source, "-o", output)
    assert status and not runs and "names a workbook" in error
    assert not (tmp_path / output).exists()

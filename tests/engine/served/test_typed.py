"""Typed programs, batches and the examples, against the real server."""

import asyncio
import csv
import json
import re
import runpy
import sqlite3
import sys
from pathlib import Path

import pyarrow.parquet
import pydantic
import pytest

import pyaici
import pyaici.server as aici
from pyaici import cli
from tests.engine.rollouts import check_rollouts, tutor

EXAMPLES = Path(__file__).parents[3] / "examples/typed"


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("AICI_API_BASE", server.url)
    monkeypatch.setenv("AICI_API_KEY", server.api_key)
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *sys.path])


def example(name, capsys):
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    return capsys.readouterr().out.splitlines()


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    large: bool


@pyaici.program(max_tokens=100)
async def capital(country: str) -> Capital:
    if not country:
        raise ValueError("no country")
    await aici.turn(f"What is the capital of {country}? Answer as JSON.")
    return await aici.gen(Capital)


def test_every_way_to_run_gives_the_same_value(server):
    value = capital.run("France", client=server.client)
    assert isinstance(value, Capital)
    assert asyncio.run(capital.arun("France")) == value
    *partials, last = capital.stream("France")
    assert last == value
    assert partials[0].large is None
    assert all(value.city.startswith(partial.city or "") for partial in partials)
    failure, again = capital.map(["", "France"])
    assert again == value
    assert 'raise ValueError("no country")' in str(failure)
    capital.publish("capital-of")
    assert server.client.run("capital-of", {"country": "France"}).result == value.model_dump()


def test_a_fields_log_probability_is_the_models(server):
    @pyaici.program(max_tokens=100)
    async def both() -> tuple[float, float]:
        await aici.FixedTokens("The capital of France, as a JSON string:\n")
        start = aici.Label()
        await aici.gen(bool)
        tokens, (field,) = start.tokens_since(), aici.last_fields().values()
        await aici.FixedTokens("", following=start)
        return field.logprob, (await aici.score([tokens[:1]]))[0]

    ours, scored = both.run()
    assert ours == pytest.approx(scored, abs=1e-3)


def test_extraction_is_verbatim_and_no_worse_than_response_format(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["extract.py"])
    *_, ours, theirs = example("extract", capsys)
    with (EXAMPLES / "notes.csv").open(encoding="utf-8") as file:
        notes = list(csv.DictReader(file))
    rows = pyarrow.parquet.read_table("people.parquet").to_pylist()
    for row, note in zip(rows, notes, strict=True):
        assert note.items() <= row.items() and row["error"] is None
        assert row["result.name"] in note["text"] and row["result.city"] in note["text"]
        assert all(0 <= value <= 1 for value in row["result.confidence"].values())
    counts = [int(re.search(r": (\d+) of", line)[1]) for line in (ours, theirs)]
    print(ours, theirs)
    assert counts[0] >= counts[1] > 0


def test_text_to_sql_gives_a_query_that_runs(capsys):
    sql, _ = example("text_to_sql", capsys)
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE orders (id, customer, total)")
    assert database.execute(sql).description


def test_the_agent_answers_from_its_tool(capsys):
    first, second = example("agent", capsys)
    assert re.fullmatch(r"In Cairo .* 31 degrees\.", first)
    assert second.startswith("In ")


def test_aici_compare(server, tmp_path, capsys):
    source = tmp_path / "in.csv"
    source.write_text("id,prompt\nfr,The capital of France is\nn,1 2 3 4 5 6\n")
    command = ["compare", "ban-phrases", str(source), "--id", "id", "-t", "6", "--json"]
    for chat in [], ["--chat"]:
        assert cli.main([*command, *chat, "--arg", '{"phrases": ["zebra"]}']) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["same"] == 2 and report["with"]["tokens"] == report["without"]["tokens"] > 0
    assert cli.main([*command, "--arg", '{"phrases": ["7"]}']) == 0
    (pair,) = json.loads(capsys.readouterr().out)["differences"]
    assert pair["row"] == "n" and "7" in pair["without"]["text"] and "7" not in pair["with"]["text"]


def test_rollouts_have_the_probabilities_of_transformers(server):
    check_rollouts(tutor.options(client=server.client), server.model)


def test_the_training_batch_leaves_out_what_the_tool_said(capsys):
    *_, counts, text = example("train_batch", capsys)
    trained, tokens = map(int, re.findall(r"\d+", counts))
    # Each of the 8 runs samples at most 7 tokens of its call and 4 of its answer.
    assert 8 * 3 <= trained <= 8 * 11 < tokens and re.search(r"\[tool\] \d+", text)


def test_aici_map_and_tag(server, tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('"Ada Byron, 36, London"\n\n{"text": 5}\n', "utf-8-sig", newline="\r\n")
    command = ["map", f"{EXAMPLES / 'extract.py'}:read", str(source), "-o", str(output)]
    assert cli.main(command) == 1
    good, bad = map(json.loads, output.read_text().splitlines())
    assert good["result"]["name"] in good["input"]
    assert "/text: Input should be a valid string" in bad["error"]

    source.write_text('"Is ice cold?"\n[{"role": "user", "content": "Is ice hot?"}]\n')
    arg = json.dumps({"labels": ["yes", "no"]})
    assert cli.main(["map", "classify", str(source), "-o", str(tmp_path / "b"), "-a", arg]) == 0
    assert len((tmp_path / "b").read_text().splitlines()) == 2

    old, new = (server.client.upload(b"# %d" % n, "a.py").module_id for n in range(2))
    server.client.tag(new, "rolled", "rolled-latest")
    for module, expected in (old[:12], old), ("rolled-latest", old), (new, new):
        assert cli.main(["tag", module, "--release", "rolled"]) == 0
        tags = {tag.tag: tag.module_id for tag in server.client.tags()}
        assert tags["rolled"] == tags["rolled-latest"] == expected

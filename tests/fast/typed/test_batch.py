"""Batches and tools, apart from any server."""

import asyncio
import json
import threading
import time
from datetime import date
from functools import partial

import pydantic
import pytest

import pyaici
from pyaici import cli
from pyaici.batches.outputs import Output
from pyaici.batches.records import Answer, Item
from pyaici.batches.runner import concurrently, run_batch


def batch(call, inputs, path=None, program="p", concurrency=4):
    engine, outcomes = partial(concurrently, lambda value: Answer(call(value)), concurrency), {}
    output = path and Output(path, "jsonl")
    run_batch(engine, lambda: map(Item, inputs), [program], output, False, outcomes.__setitem__)
    return [getattr(outcome, "result", outcome) for _, outcome in sorted(outcomes.items())]


def test_results_keep_their_order_within_the_concurrency():
    lock, running, most = threading.Lock(), set(), []

    def call(number):
        with lock:
            running.add(number)
            most.append(len(running))
        time.sleep(0.002 * (number % 5))
        running.remove(number)
        return -number

    assert batch(call, range(30), concurrency=3) == [-number for number in range(30)]
    assert max(most) <= 3


def test_overload_is_retried_and_a_failure_loses_nothing():
    refused = set()

    def call(number):
        if number == 1 or number not in refused:
            refused.add(number)
            raise pyaici.APIError("no", 400 if number == 1 else 429)
        return number

    first, failure, last = batch(call, [0, 1, 2])
    assert (first, failure.status, last) == (0, 400, 2)


def test_it_resumes_after_an_interrupt(tmp_path):
    path, calls = tmp_path / "out.jsonl", []

    def call(number):
        if number == 1:
            raise ValueError("once")
        if number == 3:
            time.sleep(0.2)
            raise KeyboardInterrupt
        return number

    with pytest.raises(KeyboardInterrupt):
        batch(call, [0, 1, 2, 3], path, concurrency=1)
    with path.open("ab") as file:
        file.write('{"index":3,"input":"日'.encode()[:-1])  # as after a crash
    assert batch(lambda n: calls.append(n) or n, [4, 0, 1, 2, 3], path) == [4, 0, 1, 2, 3]
    assert sorted(calls) == [1, 3, 4]
    assert [json.loads(line)["input"] for line in path.read_text().splitlines()] == [4, 0, 1, 2, 3]


def test_a_file_with_other_contents_is_left_alone(tmp_path):
    path = tmp_path / "out.jsonl"
    batch(str, [1, 2], path)
    before = path.read_text()
    with pytest.raises(ValueError, match="name another file"):
        batch(str, [1, 2], path, "other")
    assert path.read_text() == before
    path.write_text("my notes")
    with pytest.raises(ValueError, match="line 1, is not a result"):
        batch(str, [1], path)


class Stay(pydantic.BaseModel):
    start: date


def book(stay: Stay, nights: int = 1) -> Stay:
    """Book a room."""
    return Stay(start=stay.start.replace(day=stay.start.day + nights))


async def cancel(reference: str) -> str:
    return reference.upper()


def test_tools_validate_their_calls():
    tools = pyaici.Tools(book, cancel)
    assert [(s["name"], s["description"], s["parameters"]["required"]) for s in tools.schemas] == [
        ("book", "Book a room.", ["stay"]),
        ("cancel", "", ["reference"]),
    ]
    call = {"name": "book", "arguments": {"stay": {"start": "2026-01-02"}}}
    assert tools(call) == {"start": "2026-01-03"}
    assert "/stay: Missing" in tools({"name": "book", "arguments": {}})["error"]
    assert "book, cancel" in tools("hello")["error"]
    assert asyncio.run(tools({"name": "cancel", "arguments": {"reference": "a"}})) == "A"


@pytest.mark.parametrize(
    ("text", "cause"), [("1\n\nNaN", "line 3, is not one"), ("\n", "is empty")]
)
def test_aici_map_names_what_is_wrong_with_its_input(tmp_path, capsys, text, cause):
    (tmp_path / "in.jsonl").write_text(text)
    assert cli.main(["map", "json", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out")]) == 1
    assert cause in capsys.readouterr().err

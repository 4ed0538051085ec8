"""From a CSV file to a Parquet file of checked values, and their accuracy beside stock's.

    python examples/typed/extract.py [OUTPUT.parquet]

The notes were written and labelled by a model. A second run does only what has changed.
"""

import csv
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import httpx
import pydantic
from pyarrow import parquet

import pyaici
import pyaici.server as aici
from pyaici import cli

NOTES = Path(__file__).with_name("notes.csv")


class Person(pydantic.BaseModel):
    name: Annotated[str, aici.Quote()]
    city: Annotated[str, aici.Quote()]
    age: int = pydantic.Field(ge=0, le=120)


class Reading(Person):
    confidence: dict[str, float | None]


def question(text: str) -> list[dict[str, str]]:
    task = "Give the person's name, city and age as JSON."
    return [{"role": "user", "content": f"{text}\n\n{task}"}]


@pyaici.program(max_tokens=300)
async def read(text: str) -> Reading:
    await aici.turn(*question(text))
    person = await aici.gen(Person, source=text)
    fields = aici.last_fields()
    confidence = {name: fields[f"/{name}"].probability for name in Person.model_fields}
    return Reading(**person.model_dump(), confidence=confidence)


def stock(http: httpx.Client, text: str) -> dict[str, Any]:
    """The same schema through vLLM's own structured outputs."""
    types = {"name": "string", "city": "string", "age": "integer"}
    schema = {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in types.items()},
        "required": list(types),
        "additionalProperties": False,
    }
    body = {
        "messages": question(text),
        "temperature": 0,
        "max_tokens": 60,
        "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": schema}},
    }
    reply = http.post("chat/completions", json=body).raise_for_status().json()
    choice = reply["choices"][0]
    return json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {}


def score(found: list[dict[str, Any]], notes: list[dict[str, str]]) -> str:
    pairs = zip(found, notes, strict=True)
    marks = [
        str(got.get(name)) == note[name] for got, note in pairs for name in Person.model_fields
    ]
    return f"{sum(marks)} of {len(marks)} fields right"


def main() -> None:
    output = sys.argv[1] if sys.argv[1:] else "people.parquet"
    # As on the command line. `read` takes the column `text`, and the others are carried through.
    status = cli.main(["map", f"{__file__}:read", str(NOTES), "--id", "id", "-o", output])
    if not Path(output).exists():
        sys.exit(status)
    rows = parquet.read_table(output).to_pylist()
    ours = [{name: row.get(f"result.{name}") for name in Person.model_fields} for row in rows]

    with NOTES.open(encoding="utf-8", newline="") as file:
        notes = list(csv.DictReader(file))
    headers = {"authorization": f"Bearer {os.environ.get('AICI_API_KEY', 'none')}"}
    with (
        httpx.Client(base_url=pyaici.Client().base_url, headers=headers, timeout=600) as http,
        ThreadPoolExecutor(16) as pool,
    ):
        theirs = list(pool.map(partial(stock, http), [note["text"] for note in notes]))
    print(f"gen(Person): {score(ours, notes)}")
    print(f"response_format: {score(theirs, notes)}")


if __name__ == "__main__":
    main()

"""Extraction with verbatim quotes and a confidence for each field, beside stock response_format.

python examples/typed/extract.py
"""

import json
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
import pydantic

import pyaici
import pyaici.server as aici

# Written and labelled by a model.
DOCUMENTS = [
    json.loads(line) for line in Path(__file__).with_name("notes.jsonl").read_text().splitlines()
]


class Person(pydantic.BaseModel):
    name: Annotated[str, aici.Quote()]
    city: Annotated[str, aici.Quote()]
    age: int = pydantic.Field(ge=0, le=120)


class Reading(pydantic.BaseModel):
    person: Person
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
    return Reading(person=person, confidence=confidence)


def stock(http: httpx.Client, salt: str, text: str) -> dict[str, object]:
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
        "cache_salt": salt,
        "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": schema}},
    }
    reply = http.post("chat/completions", json=body).raise_for_status().json()
    choice = reply["choices"][0]
    return json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {}


def right(found: list[dict[str, object]]) -> int:
    pairs = zip(found, DOCUMENTS, strict=True)
    return sum(got.get(name) == truth[name] for got, truth in pairs for name in Person.model_fields)


def main() -> None:
    texts = [document["text"] for document in DOCUMENTS]
    headers = {"authorization": f"Bearer {os.environ.get('AICI_API_KEY', 'none')}"}
    with httpx.Client(base_url=pyaici.Client().base_url, headers=headers, timeout=600) as http:
        # Neither side finds the other's prompts in the cache, or pays for its own first use.
        program = read.options(cache_salt=uuid.uuid4().hex)
        ask_stock = partial(stock, http, uuid.uuid4().hex)
        program.run(texts[0]), ask_stock(texts[0])

        started = time.monotonic()
        readings = program.map(texts, concurrency=len(texts))
        ours_s, started = time.monotonic() - started, time.monotonic()
        with ThreadPoolExecutor(len(texts)) as pool:
            theirs = list(pool.map(ask_stock, texts))
        theirs_s = time.monotonic() - started

    for reading in readings:
        print(reading.model_dump_json() if isinstance(reading, Reading) else f"failed: {reading}")
    ours = [r.person.model_dump() if isinstance(r, Reading) else {} for r in readings]
    print(f"gen(Person): {right(ours)} of {3 * len(texts)} fields right in {ours_s:.1f} s")
    print(f"response_format: {right(theirs)} of {3 * len(texts)} fields right in {theirs_s:.1f} s")


if __name__ == "__main__":
    main()

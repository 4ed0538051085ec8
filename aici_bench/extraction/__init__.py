"""Short documents to read fields from. A model wrote and labelled them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from aici_bench.backend import Job
from aici_bench.extraction import models

PATH = Path(__file__).with_name("documents.json")
MAX_TOKENS = 80


class Document(msgspec.Struct):
    text: str
    model: str  # a class of `models`
    truth: dict[str, Any]
    reply: str  # what SmolLM2-135M-Instruct writes on stock vLLM; the simulated device says it too

    @property
    def question(self) -> str:
        return f"{self.text}\n\nGive this as JSON, with the keys {', '.join(self.truth)}."

    @property
    def schema(self) -> dict[str, Any]:
        return getattr(models, self.model).model_json_schema()

    def job(self) -> Job:
        """The request to stock vLLM."""
        return Job(self.question, MAX_TOKENS, constraint={"json": self.schema}, chat=True)

    def right_fields(self, reply: str) -> int:
        try:
            value = msgspec.json.decode(reply, type=dict)
        except ValueError:
            return 0
        return sum(_folded(value.get(name)) == _folded(truth) for name, truth in self.truth.items())


def _folded(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).casefold()


@cache
def documents() -> list[Document]:
    return msgspec.json.decode(PATH.read_bytes(), type=list[Document])

"""Quotes with their sources."""

from typing import Annotated

import pydantic
import pytest

import pyaici
import pyaici.server as aici
from tests.constraint_tools import BYTES, passes
from vllm_aici.controller.api.typed.quotes import Sources, Span
from vllm_aici.generation.constraints import JsonConstraint

SOURCES = {
    "mail": "Zoë (Anna's aunt) paid 12.50 for tires in New\r\n  York.",
    "empty": "",
    "note": "Dr. Ann came to 東京.",
}


@pytest.mark.parametrize(
    ("written", "source", "text"),
    [
        ("Ann", "note", "Ann"),
        (" Zoë ", "mail", "Zoë"),
        ("New York", "mail", "New\r\n  York"),
        ("TIRES", "mail", "tires"),
        ("dr ann", "note", "Dr. Ann"),
        ("京", "note", "京"),
        ("(Anna's", "mail", "(Anna's"),
    ],
)
def test_a_quote_is_found_by_its_words(written, source, text):
    start = SOURCES[source].index(text)
    assert Sources(SOURCES).find(written) == Span(text, source, start, start + len(text))


@pytest.mark.parametrize("written", ["", " ", "?", "Bob", "tire", "12", "York. Dr"])
def test_what_no_source_has_is_not_found(written):
    assert Sources(SOURCES).find(written) is None


def test_a_quote_keeps_to_one_source():
    schema = {"type": "string", "x-quote": ["a b", "c d"]}
    texts = '"b"', '"c d"', '"bc"', '"b c"', '"b\\u0000c"', '"b\0c"'
    assert [t for t in texts if passes(JsonConstraint(BYTES, schema), t)] == ['"b"', '"c d"']


class Purchase(pydantic.BaseModel):
    city: aici.Span
    things: list[Annotated[str, aici.Quote(), pydantic.Field(max_length=9)]]
    buyer: aici.Span | None
    seller: Annotated[str, aici.Quote()] | None


@pyaici.program
async def read(sources: dict[str, str]) -> Purchase:
    return await aici.gen(Purchase, source=sources)


def test_each_field_is_the_source_s_own_text_or_none():
    script = '{"city": "New York", "things": ["Tires"], "buyer": "ann", "seller": "Al Smith"}'
    assert read.test(SOURCES, script=script) == Purchase(
        city=Span("New\r\n  York", "mail", 42, 53),
        things=["tires"],
        buyer=Span("Ann", "note", 4, 7),
        seller=None,
    )


def test_a_span_alone_and_one_that_a_blank_source_lacks():
    @pyaici.program
    async def write() -> list[aici.Span | None]:
        first = await aici.gen(aici.Span, source="one two")
        return [first, await aici.gen(aici.Span | None, source=" ")]

    assert write.test(script='"two""two"') == [Span("two", None, 4, 7), None]


def test_a_source_must_be_text():
    with pytest.raises(TypeError, match="a source must be a str, not list"):
        Sources(["a"])

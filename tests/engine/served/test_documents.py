"""Long documents and quotes from them, against the real server."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import pydantic
import pytest

import pyaici
import pyaici.server as aici
from aici_bench.extraction import documents

Quoted = Annotated[str, aici.Quote()]


class Order(pydantic.BaseModel):
    product: Quoted
    quantity: int
    status: Literal["shipped", "delayed", "cancelled"]


class Person(pydantic.BaseModel):
    name: aici.Span
    city: aici.Span
    employer: aici.Span | None


def test_a_long_document_is_prompt_and_is_computed_once(server):
    source = """
import pyaici.server as aici
async def main():
    await aici.turn("The river runs past the mill. " * int(aici.get_arg()))
    aici.set_result(len(await aici.gen_tokens(regex="[a-z ]{90}", max_tokens=4)))
aici.log_level = 0
aici.start(main())
"""
    module, salt = server.client.upload(source.encode(), "main.py").module_id, uuid.uuid4().hex
    first, second = (server.client.run(module, "60", max_tokens=8, cache_salt=salt) for _ in "12")
    assert first.result == second.result == 4
    assert second.usage.computed_tokens < 150 < 400 < first.usage.computed_tokens
    with pytest.raises(pyaici.ControllerFailed, match=r"prompt of \d+ tokens is too long for the"):
        server.client.run(module, "3000", max_tokens=8)


def test_spans_cross_line_breaks_and_what_is_lacking_is_none(server):
    @pyaici.program(max_tokens=200, client=server.client)
    async def read(sources: dict[str, str]) -> Person:
        # A repeated line makes even a small model want that line.
        line = '{"name": "Ann Lee", "city": "New York", "employer": "Acme"}\n'
        await aici.FixedTokens(line * 4)
        return await aici.gen(Person, source=sources)

    assert read.run({"a": "Meet Ann Lee.", "b": "She lives in New\nYork."}) == Person(
        name=aici.Span("Ann Lee", "a", 5, 12),
        city=aici.Span("New\nYork", "b", 13, 21),
        employer=None,
    )


def test_quoted_fields_are_right_more_often_than_stock_s(server):
    @pyaici.program(max_tokens=80, client=server.client)
    async def read(question: str, text: str) -> Order:
        await aici.turn(question)
        return await aici.gen(Order, source=text)

    def stock(document):
        completion = server.openai.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": document.question}],
            max_tokens=80,
            temperature=0,
            timeout=200,
            extra_body={"structured_outputs": {"json": document.schema}},
        )
        is_whole = completion.choices[0].finish_reason == "stop"
        return json.loads(completion.choices[0].message.content)["product"] if is_whole else ""

    orders = [document for document in documents() if document.model == "Order"]
    ours = read.map([each.question for each in orders], [each.text for each in orders])
    with ThreadPoolExecutor(len(orders)) as pool:
        theirs = list(pool.map(stock, orders))

    def right(products):
        return sum(p.lower() == d.truth["product"] for p, d in zip(products, orders, strict=True))

    assert all(order.product in each.text for order, each in zip(ours, orders, strict=True))
    assert right([order.product for order in ours]) > right(theirs), (ours, theirs)

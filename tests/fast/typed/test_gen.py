"""`gen(Type)`, `last_fields`, `replace` and `turn`, through typed programs."""

import enum
import json
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

import pyaici
import pyaici.server as aici
from pyaici import testing
from vllm_aici.controller.api.typed.quotes import Sources
from vllm_aici.controller.api.typed.schemas import Rewriter, schema_of
from vllm_aici.controller.api.typed.values import _Validators
from vllm_aici.protocol import Program
from vllm_aici.vocabulary import Vocabulary, byte_spec

VOCABULARY = Vocabulary(byte_spec())


def choosing(weights):
    """A model that writes one of these texts, each with its weight."""

    def logits(tokens):
        said = VOCABULARY.detokenize(tokens)
        mass = [1e-12] * VOCABULARY.size
        for text, weight in weights.items():
            if text.encode().startswith(said):
                rest = text.encode()[len(said) :]
                mass[rest[0] if rest else VOCABULARY.eos_ids[0]] += weight
        return [math.log(each) for each in mass]

    return logits


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Item:
    size: Size
    count: int


class Order(pydantic.BaseModel):
    customer: str
    due: date
    items: list[Item]
    paid: Literal["yes", "no"] | None


@pytest.mark.parametrize(
    ("kind", "script", "expected"),
    [
        (int, "12", 12),
        (Size, '"large"', Size.LARGE),
        (pydantic.NaiveDatetime, '"2026-02-28T09:30:00"', datetime(2026, 2, 28, 9, 30)),
        (datetime, '"2026-02-28T09:30:00"', datetime(2026, 2, 28, 9, 30)),
        (datetime, '"2026-02-28T09:30:00Z"', datetime(2026, 2, 28, 9, 30, tzinfo=UTC)),
        (time, '"09:30:00"', time(9, 30)),
        (Literal["a", "b"], '"b"', "b"),
        (tuple[bool, float], "[true, 1.5]", (True, 1.5)),
        (dict[str, list[int]], '{"é": [1]}', {"é": [1]}),
        (
            Order,
            '{"customer": "Ann", "due": "2026-02-28", "items": [{"size": "small", "count": 2}], '
            '"paid": null}',
            Order(customer="Ann", due=date(2026, 2, 28), items=[Item(Size.SMALL, 2)], paid=None),
        ),
    ],
)
def test_any_type(kind, script, expected):
    @pyaici.program
    async def write() -> kind:
        return await aici.gen(kind)

    assert write.test(script=script) == expected


def test_no_key_that_the_model_lacks():
    @pyaici.program
    async def write() -> str:
        await aici.gen(Item)
        return aici.last_fields()[""].text

    assert "more" not in write.test(script='{"size": "small", "count": 2, "more": 1}')


class Account(pydantic.BaseModel):
    note: str
    name: str
    age: int

    @pydantic.field_validator("name")
    @classmethod
    def is_not_reserved(cls, name):
        if name in ("admin", "root"):
            raise ValueError("that name is reserved")
        return name

    @pydantic.model_validator(mode="after")
    def is_adult(self):
        assert self.age >= 18
        return self


@pyaici.program
async def open_account(max_retries: int = 8) -> tuple[Account, str]:
    start = aici.Label()
    return await aici.gen(Account, max_retries=max_retries), start.text_since()


def account(name, age=30):
    return f'{{"note": "kept", "name": "{name}", "age": {age}}}'


def test_a_validator_rewinds_only_its_field():
    seen = []
    model = choosing({account("admin"): 5, account("root"): 3, account("eve"): 1})

    def script(tokens):
        seen.append(VOCABULARY.detokenize(tokens))
        return model(tokens)

    value, text = open_account.test(script=script)
    assert (value.name, text) == ("eve", account("eve"))
    assert seen.count(b'{"note": "k') == 1
    assert not [said for said in seen if b'"admin", ' in said]


def test_a_validator_of_the_whole_rewinds_a_field_of_it():
    script = choosing({account("eve", 12): 5, account("eve", 40): 1})
    assert open_account.test(script=script)[0].age == 40


def test_a_field_that_keeps_failing_is_named():
    script = choosing({account("admin"): 5, account("root"): 3})
    with pytest.raises(pyaici.ControllerFailed, match=r"1 retries; /name: .* is reserved"):
        open_account.test(1, script=script)


def test_a_member_of_a_union_is_not_blamed_while_another_may_fit():
    class Cat(pydantic.BaseModel):
        lives: Annotated[int, pydantic.AfterValidator(lambda lives: range(10).index(lives))]

    class Game(pydantic.BaseModel):
        lives: int
        title: str

    @pyaici.program
    async def write() -> list[Cat | Game]:
        return await aici.gen(list[Cat | Game])

    assert write.test(script='[{"lives": 30, "title": "x"}]') == [Game(lives=30, title="x")]


def test_a_value_that_is_cut_short_raises():
    @pyaici.program
    async def write() -> str:
        return await aici.gen(str, max_tokens=3)

    with pytest.raises(pyaici.ControllerFailed, match="max_tokens=3"):
        write.test(script='"abcdef"')


def test_a_number_that_may_go_on_is_not_taken_for_whole():
    @pyaici.program
    async def write() -> int:
        return await aici.gen(int, max_tokens=3)

    assert write.test(script="123") == 123
    with pytest.raises(pyaici.ControllerFailed, match="cut off by max_tokens=3"):
        write.test(script="12345")


def test_a_decimal_in_quotes_can_only_be_a_number():
    @pyaici.program
    async def write() -> Decimal:
        return await aici.gen(Decimal, max_retries=0)

    assert write.test(script=choosing({'"free"': 9, '"1.50"': 1})) == Decimal("1.50")


def test_a_decimal_keeps_its_digits():
    class Line(pydantic.BaseModel):
        price: Decimal | None
        rates: dict[str, list[Decimal]]
        weight: float

    @pyaici.program
    async def write() -> list[str]:
        line, alone = await aici.gen(Line), await aici.gen(Decimal)
        return list(map(repr, [line.price, *line.rates["a"], line.weight, alone]))

    long = "0.1234567890123456789012"
    script = f'{{"price": 12.50, "rates": {{"a": [{long}, "1.0"]}}, "weight": 1.50}}3.10'
    assert write.test(script=script) == [
        *("Decimal('12.50')", f"Decimal('{long}')", "Decimal('1.0')", "1.5", "Decimal('3.10')")
    ]


def test_a_long_value_is_validated_seldom_and_its_fault_is_still_found():
    calls = []

    def count(items):
        calls.append(len(items))
        return items

    names = ["eve"] * 2000 + ["admin"] + ["eve"] * 100
    text = f"[{', '.join(map(account, names))}]".encode()
    kind = Annotated[list[Account], pydantic.BeforeValidator(count)]
    check, said = (
        _Validators(pydantic.TypeAdapter(kind), Rewriter({}, Sources(None)), 8),
        bytearray(),
    )
    while not (fault := check.inspect(said, final=False)):
        said += text[len(said) : len(said) + 16]
        assert len(said) < len(text)
    assert text[fault.start : fault.end] == b'admin"'
    assert sum(calls) < 80 * len(names)


def test_a_check_names_a_key_as_a_json_pointer_does():
    arg = {"schema": {"properties": {"a/b": {"type": "string"}}}, "checks": {"/a~1b": ".."}}
    script = choosing({'{"a/b": "1"}': 5, '{"a/b": "1x"}': 1})
    result = testing.run("json", arg=arg, script=script).result
    assert result == {"value": {"a/b": "1x"}, "retries": {"/a~1b": 1}}


def test_a_fields_probability_leaves_out_its_punctuation():
    class Pair(pydantic.BaseModel):
        name: str
        age: int

    @pyaici.program
    async def write() -> dict[str, tuple[str, float]]:
        await aici.gen(Pair)
        return {path: (f.text, f.probability) for path, f in aici.last_fields().items()}

    weights = {
        '{"name": "Ann", "age": 7}': 0.3,
        '{"name": "Ann", "age": 8}': 0.1,
        '{"name": "Anna", "age": 7}': 0.35,
        '{"name": "Bob", "age": 7}': 0.25,
    }
    fields = write.test(script=choosing(weights))
    assert fields["/name"] == ('"Ann"', pytest.approx(0.75, abs=1e-4))
    assert fields["/age"] == ("7", pytest.approx(0.75, abs=1e-4))
    assert fields[""][1] == pytest.approx(0.75**2, abs=1e-4)


def test_replace_keeps_what_follows_and_moves_its_labels():
    @pyaici.program
    async def prune() -> list[str]:
        await aici.FixedTokens("a ")
        start = aici.Label()
        await aici.FixedTokens("long output")
        end = aici.Label()
        await aici.FixedTokens(" b ")
        later = aici.Label()
        await aici.FixedTokens("c")
        await aici.replace(start, end, "…")
        texts = [label.text_since() for label in (start, end, later)]
        return [aici.detokenize(aici.get_tokens()).decode(), *texts, await aici.gen_text()]

    assert prune.test(script="a … b c d") == ["a … b c", "… b c", " b c", "c", " d"]


def test_turns_build_the_conversation_that_the_template_gives():
    @pyaici.program
    async def talk() -> bool:
        await aici.turn({"role": "system", "content": "Be brief."}, "Hi")
        await aici.FixedTokens("Hello")
        await aici.turn("Bye")
        texts = {"system": "Be brief.", "user": "Hi", "assistant": "Hello"}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        return aici.get_tokens() == aici.chat([*messages, {"role": "user", "content": "Bye"}])

    assert talk.test(tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")


def test_javascript_replaces_and_reads_fields():
    source = b"""
        import * as aici from "aici";
        start(async () => {
          const first = new aici.Label();
          await fixed("old");
          const last = new aici.Label();
          await gen({ json: { const: { a_b: 1 } }, whitespace: "compact" });
          await aici.replace(first, last, "new");
          aici.setResult(aici.lastFields()["/a_b"]);
        });
    """
    result = testing.run(Program("javascript", "main.js", source))
    assert result.forks[0].text.replace(" ", "") == 'new{"a_b":1}'
    assert result.result == {"text": "1", "logprob": None, "probability": None}


def test_a_quote_is_verbatim_and_escaped():
    @pyaici.program
    async def cite(text: str) -> str:
        return await aici.gen(Annotated[str, aici.Quote()], source=text)

    text = 'She said "déjà vu"\nand left.'
    assert cite.test(text, script='"said \\"déjà vu\\"\\nand"') == 'said "déjà vu"\nand'
    assert cite.test(text, script='"She shouted"') in text
    with pytest.raises(pyaici.ControllerFailed, match="needs text to quote: the source is empty"):
        cite.test("")


def test_a_lark_grammars_fields_are_its_captures():
    @pyaici.program
    async def parse() -> dict[str, tuple[str, float]]:
        aici.track(logprobs=True)
        grammar = 'start: key "=" value ";"\nkey[capture]: /[a-z]+/\nvalue[capture]: /[a-z]+/'
        await aici.gen_text(lark=grammar)
        return {name: (f.text, f.probability) for name, f in aici.last_fields().items()}

    fields = parse.test(script=choosing({"a=a;": 0.6, "a=b;": 0.2, "b=a;": 0.2}))
    assert fields == {"key": ("a", pytest.approx(0.8)), "value": ("a", pytest.approx(0.75))}


def test_the_json_controller_gives_confidences():
    arg = {"schema": {"type": "array", "items": {"type": "string"}}, "confidence": True}
    script = choosing({'["yes"]': 0.7, '["no"]': 0.3})
    confidence = testing.run("json", arg=arg, script=script).result["confidence"]
    assert confidence == {"": pytest.approx(0.7), "/0": pytest.approx(0.7)}


def test_many_fields_can_quote_a_long_document():
    quote = Annotated[str, aici.Quote()]
    kind = pydantic.create_model("Many", **{f"f{n}": (quote, ...) for n in range(40)})
    schema = schema_of(pydantic.TypeAdapter(kind), Sources("Some text.\n" * 9000))
    assert len(json.dumps(schema)) < 200_000

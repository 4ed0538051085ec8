"""Questions with schemas, as Pydantic writes them and in the form that Zod gives them."""

import datetime
import enum
from typing import Any, Literal

from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str
    age: int


class Mood(enum.StrEnum):
    HAPPY = "happy"
    SAD = "sad"


class Review(BaseModel):
    mood: Mood
    stars: int = Field(ge=1, le=5, description="How many stars it gave")


class Guests(BaseModel):
    people: list[str]


class City(BaseModel, extra="forbid"):
    name: str = Field(max_length=12)
    capital: bool


class Trip(BaseModel):
    to: City


class Contact(BaseModel):
    name: str
    phone: str | None = None


class Price(BaseModel):
    amount: float
    currency: Literal["EUR", "USD"]


class Event(BaseModel):
    day: datetime.date


class Stock(BaseModel):
    counts: dict[str, int]


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Point(BaseModel):
    xy: tuple[int, int]


class Folder(BaseModel):
    name: str
    parent: "Folder | None"


class Crate(BaseModel):
    eggs: int = Field(multiple_of=6)  # vLLM's default back end passes this on to another


def _object(required: list[str] | None = None, /, **properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


def _zod(schema: dict[str, Any], version: Literal[3, 4] = 4) -> dict[str, Any]:
    drafts = {
        3: "http://json-schema.org/draft-07/schema#",
        4: "https://json-schema.org/draft/2020-12/schema",
    }
    return {"$schema": drafts[version], **schema}


_STRING = {"type": "string"}
_INT = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}
_PYDANTIC: list[tuple[str, type[BaseModel]]] = [
    ("Maria Lopez is 34.", Person),
    ("I loved it, five stars!", Review),
    ("Ann and Bob came.", Guests),
    ("Paris is the capital of France.", City),
    ("We fly to Köln.", Trip),
    ("Tom has no phone.", Contact),
    ("It costs 12.50 euros.", Price),
    ("The party is on 2024-03-09.", Event),
    ("We have 3 apples and 5 pears.", Stock),
    ("My dog is 4.", Owner),
    ("The point is at 3, 7.", Point),
    ("The folder is called home.", Folder),
    ("The crate has 12 eggs.", Crate),
]
_ZOD = [
    ("Aiko is 27.", _zod(_object(name=_STRING, age=_INT))),
    ("The flag is red and white.", _zod(_object(colors={"type": "array", "items": _STRING}))),
    ("Sam has no city.", _zod(_object(name=_STRING, city={"anyOf": [_STRING, {"type": "null"}]}))),
    ("The task is done.", _zod(_object(status={"type": "string", "enum": ["open", "done"]}))),
    ('She said "hi" twice.', _zod(_object(["quote"], quote=_STRING, times={"type": "number"}))),
    ("Order AB-12 is late.", _zod(_object(id={**_STRING, "pattern": "^[A-Z]{2}-\\d{2}$"}), 3)),
    ("The file is a/b.txt.", _zod(_object(path={"type": ["string", "null"]}), 3)),
    ("It weighs 2.5 kg.", _zod(_object(kg={"type": "number", "exclusiveMinimum": 0}), 3)),
    ("The primes 2, 3 and 5.", _zod({"type": "array", "items": _INT, "minItems": 1})),
]
EXTRACTIONS: list[tuple[str, dict[str, Any]]] = [
    (f"{text} Give that as JSON.", schema)
    for text, schema in [*((text, model.model_json_schema()) for text, model in _PYDANTIC), *_ZOD]
]

# The arguments of two tools.
WEATHER = _object(city={"type": "string", "enum": ["Oslo", "Rome"]})
SWITCH = _object(on={"type": "boolean"})

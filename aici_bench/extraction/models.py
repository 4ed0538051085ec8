"""What is read from each document. The benchmark also sends this file to the server."""

from typing import Literal

from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int
    city: str


class Order(BaseModel):
    product: str
    quantity: int
    status: Literal["shipped", "delayed", "cancelled"]


class Meeting(BaseModel):
    people: list[str]
    day: str

"""An agent that calls a typed Python tool, and prunes the tool's output once it has been used.

python examples/typed/agent.py
"""

from typing import Literal

import pydantic

import pyaici
import pyaici.server as aici

City = Literal["Oslo", "Cairo", "Lima"]


def temperature(city: City) -> int:
    """The temperature in a city, in degrees Celsius."""
    return {"Oslo": 4, "Cairo": 31, "Lima": 19}[city]


class Lookup(pydantic.BaseModel):
    city: City


@pyaici.program(on_ask=pyaici.Tools(temperature), max_tokens=600)
async def assist(questions: list[str]) -> list[str]:
    answers = []
    for question in questions:
        await aici.turn(question)
        start = aici.Label()
        await aici.FixedTokens("I look up the city in the question: ")
        lookup = await aici.gen(Lookup)
        degrees = await aici.ask({"name": "temperature", "arguments": lookup.model_dump()})
        await aici.FixedTokens(f"\nThe tool says {degrees} degrees.\n", special=False)
        end = aici.Label()
        lead = f"In {lookup.city} the tool says it is "
        await aici.FixedTokens(lead)
        answers.append(lead + await aici.gen_text(regex=r"\d+ degrees\."))
        await aici.replace(start, end, "")  # later turns see the answer alone
    return answers


if __name__ == "__main__":
    print(*assist.run(["How warm is it in Cairo?", "How cold is it in Oslo?"]), sep="\n")

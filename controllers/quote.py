"""Reply only with verbatim quotes from a source, one to a line.

    {"source": "The sky is blue. Grass is green.", "split": "sentence", "max_quotes": 2}

The model reads only the prompt, so put the source there too. The result is
`{"quotes": [{"text": ..., "start": ..., "end": ...}]}`, where `source[start:end]` is the text and
offsets count characters. A passage that occurs twice gets its first place.
"""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    source: Annotated[str, Meta(pattern=r"\S", description="The text to quote from")]
    split: Annotated[
        Literal["word", "char", "sentence"], Meta(description="Where a quote may start and end")
    ] = "word"
    max_quotes: Annotated[
        int, Meta(ge=1, description="The most quotes; the model may stop after each")
    ] = 1
    prefill: Annotated[str, Meta(description="Forced ahead of the first quote")] = ""


def locate(text: str, source: str) -> dict[str, str | int]:
    # Prefer "art" as a word to the "art" in "start".
    whole = re.search(rf"(?<!\S){re.escape(text)}(?!\S)", source)
    start = whole.start() if whole else source.index(text)
    return {"text": text, "start": start, "end": start + len(text)}


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.think()
    await aici.FixedTokens(arg.prefill + '"', special=False)
    quotes = []
    while True:
        text = await aici.gen_text(substring=arg.source, substring_split=arg.split, max_tokens=None)
        quotes.append(locate(text.removesuffix('"'), arg.source))
        aici.set_result({"quotes": quotes})
        if len(quotes) == arg.max_quotes or aici.get_tokens()[-1] in aici.eos_tokens():
            return
        if not await aici.gen_text(one_of=["", '\n"']):
            return


aici.log_level = 0
aici.start(main())

"""Reply with a sentence of a grammar: a bundled one, or your own in Lark or yacc.

    {"name": "sql"}
    {"lark": "start: \\"yes\\" | \\"no\\""}

The bundled grammars are `c`, `csv`, `latex-math`, `markdown-table`, `sql` (one SELECT), `toml` and
`xml`. The result is `{"text": ...}`. A reply that the token limit cuts short has no result.
"""

from msgspec import Struct

import pyaici.server as aici
from vllm_aici.guest import grammars


class Arg(Struct, forbid_unknown_fields=True):
    name: str | None = None
    lark: str | None = None
    yacc: str | None = None
    elements: list[str] | None = None  # for `xml`: the element names, in place of some common ones
    prefill: str = ""  # forced ahead of the sentence

    def __post_init__(self) -> None:
        if [self.name, self.lark, self.yacc].count(None) != 2:
            raise ValueError("give exactly one of `name`, `lark` and `yacc`")
        if self.elements is not None and self.name != "xml":
            raise ValueError("`elements` is only for the grammar `xml`")
        if self.name is not None:
            dialect, source = grammars.bundled(self.name, self.elements)
            self.lark, self.yacc = (source, None) if dialect == "lark" else (None, source)


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.think()
    await aici.FixedTokens(arg.prefill, special=False)
    text = await aici.gen_text(lark=arg.lark, yacc=arg.yacc, max_tokens=None)
    aici.set_result({"text": text})


aici.log_level = 0
aici.start(main())

"""Reply with a sentence of a grammar: a bundled one, or your own in Lark, GBNF or yacc.

    {"name": "sql", "tables": {"orders": ["id", "total"]}}
    {"lark": "start: \\"yes\\" | \\"no\\""}

The bundled grammars are `c`, `css`, `csv`, `html`, `javascript`, `latex-math`, `markdown`,
`markdown-table`, `notebook`, `python`, `sql` (one SELECT), `toml` and `xml`. The result is
`{"text": ...}`. A reply that the token limit cuts short has no result.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici
from vllm_aici.generation import grammars


class Arg(Struct, forbid_unknown_fields=True):
    name: Annotated[str | None, Meta(description="A bundled grammar")] = None
    lark: Annotated[str | None, Meta(description="A grammar in llguidance's Lark")] = None
    gbnf: Annotated[str | None, Meta(description="A grammar in llama.cpp's notation")] = None
    yacc: Annotated[str | None, Meta(description="A grammar in AICI's yacc")] = None
    elements: Annotated[
        list[str] | None, Meta(description="For `xml`, the element names, in place of common ones")
    ] = None
    tables: Annotated[
        dict[str, list[str]] | None, Meta(description="For `sql`, the columns of each table")
    ] = None
    prefill: Annotated[str, Meta(description="Forced ahead of the sentence")] = ""

    def __post_init__(self) -> None:
        if [self.name, self.lark, self.gbnf, self.yacc].count(None) != 3:
            raise ValueError("give exactly one of `name`, `lark`, `gbnf` and `yacc`")
        if self.elements is not None and self.name != "xml":
            raise ValueError("`elements` is only for the grammar `xml`")
        if self.tables is not None and self.name != "sql":
            raise ValueError("`tables` is only for the grammar `sql`")
        if self.name is not None:
            dialect, source = grammars.bundled(self.name, self.elements)
            self.lark, self.yacc = (source, None) if dialect == "lark" else (None, source)


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.think()
    await aici.FixedTokens(arg.prefill, special=False)
    if arg.tables is None:
        text = await aici.gen_text(lark=arg.lark, gbnf=arg.gbnf, yacc=arg.yacc, max_tokens=None)
    else:
        text = await aici.gen_text(constraint=aici.SqlConstraint(arg.tables), max_tokens=None)
    aici.set_result({"text": text})


aici.log_level = 0
aici.start(main())

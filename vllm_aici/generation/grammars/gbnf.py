"""Translating llama.cpp's GBNF to Lark.

llguidance's converter does the rules. It misreads some escapes and the dot, so literals and classes
go through it as numbers, and are spelled here.
"""

import json
import re
import sys

from llguidance.gbnf_to_lark import GrammarParser, gbnf_to_lark

from vllm_aici import isolation
from vllm_aici.generation.regexes.charsets import ANY, Chars

_LEXEME = re.compile(r'#.*|"(?:[^"\\]|\\.)*"|\[(?:[^]\\]|\\.)*]|\.|[\w-]+')
_CHAR = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


@isolation.salted_cache(16)
def to_lark(source: str) -> str:
    """Raises `RuntimeError` with the cause."""
    source = source.removeprefix("\ufeff")
    leaves: list[str] = []
    names: dict[str, str] = {}

    def numbered(lexeme: re.Match[str]) -> str:
        text = lexeme[0]
        if text[0] in '"[.':
            leaves.append(_leaf(text))
            return f'"{len(leaves) - 1}"'
        if text[0] == "#" or text.isdigit():
            return text * text.isdigit()
        if text not in names:
            names[text] = _unused(text, {"root", "start", *names.values()})
        return names[text]

    try:
        defined = GrammarParser().parse(source)
        body = _LEXEME.sub(numbered, source)
        if missing := [name for name in ("root", *names) if name not in defined]:
            raise ValueError(f"there is no rule {missing[0]!r}")
        # Behind another name, a root with no recursion becomes one terminal, as exact as a regex.
        lark = gbnf_to_lark(f"root ::= {names['root']}\n{body}")
    except Exception as error:  # the converter raises the base class too
        raise RuntimeError(f"bad GBNF grammar: {error}") from None
    return re.sub(r'"(\d+)"', lambda number: leaves[int(number[1])], lark)


def _unused(name: str, taken: set[str]) -> str:
    """A name for Lark, to which the converter's names are all of one case."""
    name = re.sub("[^a-z0-9]", "_", name.lower())
    while name in taken or not name[0].isalpha():
        name = f"the_{name}"
    return name


def _leaf(text: str) -> str:
    if text == ".":
        return f"/{ANY}/"
    if text[0] == '"':
        return json.dumps("".join(chr(_code(char)) for char in re.findall(_CHAR, text[1:-1], re.S)))
    spans = re.findall(f"({_CHAR})(?:-({_CHAR}))?", text[1:-1].removeprefix("^"), re.S)
    ranges = [(_code(low), _code(high or low)) for low, high in spans]
    if any(low > high for low, high in ranges):
        raise ValueError(f"the class {text} has a range that runs backwards")
    chars = Chars.spanning(ranges)
    return f"/{~chars if text[1] == '^' else chars & ANY}/"


def _code(char: str) -> int:
    if len(char) <= 2:
        return ord(_CONTROLS.get(char[1:], char[-1]))
    if (code := int(char[2:], 16)) > sys.maxunicode:
        raise ValueError(f"{char} is no character")
    return code

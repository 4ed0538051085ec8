"""Reading GBNF, as llama.cpp and xgrammar write it, and a request's own grammar."""

import re
import sys
from collections.abc import Iterator

from vllm_aici import isolation
from vllm_aici.generation.grammars import dead_ends, plain_lark, rules, terminals
from vllm_aici.generation.grammars.rules import Lexeme
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.charsets import ANY, Chars
from vllm_aici.text import decode_text

_LEXEME = re.compile(
    r"""
      (?P<blank>\s+|\#.*)
    | (?P<name>\w[\w-]*(?:\.[\w-]+)*)(?P<rule>\s*::=)?
    | (?P<leaf>"(?:[^"\\]|\\.)*"|\[(?:[^]\\]|\\.)*]|\.)
    | (?P<count>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?})
    | (?P<hint>\(=)
    | (?P<other>.)
    """,
    re.VERBOSE,
)
_CHAR = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


@isolation.salted_cache(16)
def to_lark(source: str) -> str:
    """Raises `RuntimeError` with the cause."""
    try:
        return terminals.to_lark(rules.parse(_lexemes(decode_text(source)), "root"), "root")
    except ValueError as error:
        raise RuntimeError(f"bad GBNF grammar: {error}") from None


def any_to_lark(source: str) -> str:
    """A request's grammar, which vLLM takes for GBNF if it has `::=` outside its comments."""
    if "::=" in re.sub("(#|//).*", "", source):
        return to_lark(source)
    source = decode_text(source)
    return plain_lark.without_lexer(source) or dead_ends.mend(source, "grammar")


def _lexemes(source: str) -> Iterator[Lexeme]:
    line = 1
    for found in _LEXEME.finditer(source):
        text = found[0]
        if found["name"]:
            yield Lexeme("rule" if found["rule"] else "name", found["name"], line)
        elif found["leaf"]:
            yield Lexeme("leaf", _leaf(text), line)
        elif found["count"]:
            yield Lexeme("count", rules.bounds(text), line)
        elif found["hint"]:
            yield Lexeme("(=", None, line)
        elif text in ("(", ")", "|"):
            yield Lexeme(text, None, line)  # type: ignore[arg-type]
        elif text in ("<", "!"):
            raise ValueError(f"line {line} names a token, which only a Lark grammar can")
        elif text in ('"', "["):
            raise ValueError(f"an unclosed {text} in line {line}")
        elif not found["blank"]:
            raise ValueError(f"a stray {text!r} in line {line}")
        line += text.count("\n")
    yield Lexeme("end", None, line)


def _leaf(text: str) -> syntax.Node:
    if text == ".":
        return ANY
    if text[0] == '"':
        return rules.literal("".join(chr(_code(c)) for c in re.findall(_CHAR, text[1:-1], re.S)))
    spans = re.findall(f"({_CHAR})(?:-({_CHAR}))?", text[1:-1].removeprefix("^"), re.S)
    ranges = [(_code(low), _code(high or low)) for low, high in spans]
    if any(low > high for low, high in ranges):
        raise ValueError(f"the class {text} has a range that runs backwards")
    chars = Chars.spanning(ranges)
    return ~chars if text[1] == "^" else chars & ANY


def _code(char: str) -> int:
    if len(char) == 2 and char[1].isalnum() and char[1] not in _CONTROLS:
        raise ValueError(f"{char} is no escape of GBNF")
    if len(char) <= 2:
        return ord(_CONTROLS.get(char[1:], char[-1]))
    if (code := int(char[2:], 16)) > sys.maxunicode:
        raise ValueError(f"{char} is no character")
    return code

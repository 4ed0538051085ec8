"""Lark as vLLM's default back end reads it: a terminal may end wherever it matches."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from vllm_aici import isolation
from vllm_aici.generation.grammars import rules, terminals
from vllm_aici.generation.grammars.rules import Lexeme
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.charsets import Chars

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LEXEME = re.compile(
    rf"""
      ^[ \t]*[?!]?(?P<rule>[\w-]+)(?:\.-?\d+)?[ \t]*:
    | ^[ \t]*%import[ \t]+common\.(?P<common>\w+)[ \t\r]*$
    | (?P<blank>\s|(?://|\#).*|->[ \t]*\w+)
    | (?P<low>{_STRING})\s*\.\.\s*(?P<high>{_STRING})
    | (?P<literal>{_STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[ims]*)(?!\w)
    | (?P<count>[*+?]|\{{[\d, ]+}}|~\s*\d+(?:\s*\.\.\s*\d+)?)
    | (?P<name>\w[\w-]*)
    | .
    """,
    re.VERBOSE | re.MULTILINE,
)


# The terminals of Lark's own library that grammars most often import.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}


def parse(source: str) -> rules.Rules | None:
    """None for a grammar with other directives, options or tokens, and for one with a mistake."""
    try:
        return rules.parse(_lexemes(source), "start")
    except (ValueError, TypeError, KeyError):
        return None


@isolation.salted_cache(16)
def without_lexer(source: str) -> str | None:
    with suppress(ValueError):
        return terminals.to_lark(parsed, "start") if (parsed := parse(source)) else None
    return None


def has_dead_end(source: str) -> bool:
    """Whether it is plain, and llguidance's lexer could never get past one of its terminals."""
    if (parsed := parse(source)) is None:
        return False
    named = {number for name, number in parsed.names.items() if name.isupper()}
    return terminals.swallows(parsed, "start", parsed.leaves | named)


def _lexemes(source: str) -> Iterator[Lexeme]:
    for found in _LEXEME.finditer(source):
        text = found[0]
        if found["rule"] or found["name"]:
            yield Lexeme("rule" if found["rule"] else "name", found["rule"] or text)
        elif found["common"]:
            yield Lexeme("rule", found["common"])
            yield Lexeme("leaf", syntax.parse(_COMMON[found["common"]]))
        elif found["low"]:
            span = ord(json.loads(found["low"])), ord(json.loads(found["high"]))
            yield Lexeme("leaf", Chars((span,)))
        elif found["literal"]:
            pattern = re.escape(json.loads(found["literal"]))
            yield Lexeme("leaf", syntax.parse(pattern, ignore_case=bool(found["any_case"])))
        elif found["regex"]:
            yield Lexeme("leaf", syntax.parse(f"(?{found['flags']}){found['regex']}"))
        elif found["count"]:
            yield Lexeme("count", rules.bounds(text.replace("..", ",")))
        elif text in ("(", "[", "|"):
            yield Lexeme("|" if text == "|" else "(")
        elif text in (")", "]"):
            yield Lexeme(")")
            if text == "]":
                yield Lexeme("count", (0, 1))
        elif not found["blank"]:
            raise ValueError(text)
    yield Lexeme("end")

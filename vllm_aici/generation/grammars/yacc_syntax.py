"""Reading AICI's dialect of yacc: rules with quoted terminals, and no actions."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_aici.text import decode_text

_LEXEME = re.compile(
    r"""(?P<blank> \s+ | //[^\n]* | /\*(?s:.*?)\*/ )
      | (?P<quoted> ".+?" | '.+?' )
      | (?P<name> [A-Za-z_.][\w.]* )
      | (?P<directive> %% | %[\w-]+ )
      | (?P<other> \d+ | . )""",
    re.VERBOSE,
)


class Terminal(NamedTuple):
    """What stands between the quotes."""

    text: str

    @property
    def is_regex(self) -> bool:
        return len(self.text) > 2 and self.text[0] == self.text[-1] == "/"


Symbol = str | Terminal
Rules = dict[str, list[list[Symbol]]]


class Grammar(NamedTuple):
    start: str
    rules: Rules


class _Lexeme(NamedTuple):
    kind: str
    text: str
    line: int


def bad_grammar(cause: str) -> RuntimeError:
    return RuntimeError(f"bad yacc grammar: {cause}")


def parse(source: str) -> Grammar:
    lexemes = _lex(source)
    start, declared = _declarations(lexemes)
    rules: Rules = {}
    while (name := next(lexemes)).kind != "end" and name.text != "%%":
        if name.kind != "name":
            raise _unexpected(name, "a rule's name")
        if (colon := next(lexemes)).text != ":":
            raise _unexpected(colon, "':'")
        rules.setdefault(name.text, []).extend(_alternatives(lexemes, declared))

    if not rules:
        raise bad_grammar("it has no rules")
    start = start or next(iter(rules))
    used = [symbol for alternatives in rules.values() for a in alternatives for symbol in a]
    for symbol in [start, *used]:
        if isinstance(symbol, str) and symbol not in rules:
            raise bad_grammar(f"the rule {symbol!r} is not defined")
    return Grammar(start, rules)


def _lex(source: str) -> Iterator[_Lexeme]:
    line = 1
    for match in _LEXEME.finditer(decode_text(source)):
        if match.lastgroup != "blank":
            yield _Lexeme(str(match.lastgroup), match[0], line)
        line += match[0].count("\n")
    yield _Lexeme("end", "the end", line)


def _declarations(lexemes: Iterator[_Lexeme]) -> tuple[str, set[str]]:
    """The start rule, and the names that are declared as terminals."""
    start = directive = ""
    declared = set()
    while (lexeme := next(lexemes)).text != "%%":
        # Precedence picks among parses. Unlike %nonassoc, these never change what is accepted.
        if lexeme.text in ("%start", "%token", "%left", "%right", "%expect", "%expect-rr"):
            directive = lexeme.text
        elif lexeme.kind == "directive":
            raise bad_grammar(f"line {lexeme.line}: {lexeme.text} is not supported")
        elif directive == "%start" and lexeme.kind == "name":
            start, directive = lexeme.text, ""
        elif directive in ("%token", "%left", "%right") and lexeme.kind in ("name", "quoted"):
            declared.add(lexeme.text)
        elif not (directive.startswith("%expect") and lexeme.text.isdigit()):
            raise _unexpected(lexeme, "a declaration or %%")
    return start, declared


def _alternatives(lexemes: Iterator[_Lexeme], declared: set[str]) -> list[list[Symbol]]:
    alternatives: list[list[Symbol]] = [[]]
    while (lexeme := next(lexemes)).text != ";":
        if lexeme.text == "|":
            alternatives.append([])
        elif lexeme.kind == "quoted":
            alternatives[-1].append(Terminal(lexeme.text[1:-1]))
        elif lexeme.kind == "name":
            name = lexeme.text
            alternatives[-1].append(Terminal(name) if name in declared else name)
        elif lexeme.text == "%prec":
            if (operator := next(lexemes)).kind not in ("name", "quoted"):
                raise _unexpected(operator, "a terminal")
        elif lexeme.text != "%empty":
            raise _unexpected(lexeme, "a symbol, '|' or ';'")
    return alternatives


def _unexpected(lexeme: _Lexeme, expected: str) -> RuntimeError:
    return bad_grammar(f"line {lexeme.line}: expected {expected}, found {lexeme.text}")

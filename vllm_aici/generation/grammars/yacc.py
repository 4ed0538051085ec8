"""Translating AICI's yacc to llguidance's Lark.

The hard part is the lexer. AICI has one for all terminals, while llguidance's knows only those
that the parser expects. Left alone it would take the keyword `int` for a name, and `intx` for
`int x`. So:

- A regex gives up the strings that a literal or a longer regex wins from it.
- A literal *bars* the bytes that would make AICI's lexer read on, such as letters after `int`.
  Each rule is copied for the bytes barred before it and after it, and a terminal never starts
  with a barred byte. Skipped text is written into the rules, as it is what lifts a bar.

Sets of bytes are ints: bit `b` stands for byte `b`.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from vllm_aici.generation.grammars.yacc_syntax import (
    Grammar,
    Rules,
    Symbol,
    Terminal,
    bad_grammar,
    parse,
)
from vllm_aici.generation.matcher import BYTE_MODE, BYTES, Matcher, escape, regex_terminal

MAX_RULES = 20_000  # after copying

_ALL_BYTES = (1 << 256) - 1


def to_lark(source: str) -> str:
    """Raises `RuntimeError` for a grammar that is malformed, or that has no sentence."""
    grammar = _with_skips(parse(source))
    symbols = (s for alternatives in grammar.rules.values() for a in alternatives for s in a)
    terminals = list(dict.fromkeys(s for s in symbols if isinstance(s, Terminal)))
    return _Translator(grammar.rules, _lexemes(terminals)).translate(grammar.start)


def _with_skips(grammar: Grammar) -> Grammar:
    """Allow skipped text before each terminal, and at the end. Our rules' names hold a space."""
    skips = [a[0] for a in grammar.rules.get("SKIP", []) if [type(s) for s in a] == [Terminal]]
    if not skips:
        return grammar
    rules: Rules = {
        " start": [[grammar.start, " gap"]],
        " gap": [[], *([" gap", skip] for skip in skips)],
    }

    def padded(symbol: Symbol) -> str:
        if isinstance(symbol, str):
            return symbol
        name = f" before {symbol.text}"
        rules[name] = [[" gap", symbol]]
        return name

    for name, alternatives in grammar.rules.items():
        rules[name] = [[padded(symbol) for symbol in a] for a in alternatives]
    return Grammar(" start", rules)


class _Lexeme(NamedTuple):
    lark: str
    first: int  # the bytes that it can start with
    bars: int = 0


def _lexemes(terminals: list[Terminal]) -> dict[Terminal, _Lexeme]:
    def spell(terminal: Terminal) -> str:
        return regex_terminal(terminal.text[1:-1] if terminal.is_regex else escape(terminal.text))

    def matcher(lark: str) -> Matcher:
        return Matcher(BYTES, "yacc grammar", f"{BYTE_MODE}start: T\nT: {lark}")

    literals = [terminal for terminal in terminals if not terminal.is_regex]
    regexes = sorted((t for t in terminals if t.is_regex), key=lambda t: -len(t.text))
    lexemes = {}
    if literals:
        anything = matcher(" | ".join(map(spell, terminals)))
    for literal in literals:
        text = list(literal.text.encode())
        bars = anything.after(text).bits & _ALL_BYTES
        lexemes[literal] = _Lexeme(spell(literal), 1 << text[0], bars)

    for regex in regexes:
        lark = spell(regex)
        alone = matcher(lark)
        first = alone.allowed().bits & _ALL_BYTES
        if alone.is_complete():
            lark += " & /(?s:.+)/"
        if winners := [spell(t) for t, lexeme in lexemes.items() if lexeme.first & first]:
            lark += f" & ~({' | '.join(winners)})"
            # The optional end keeps the language from being empty, which is an error.
            first = matcher(f"({lark})?").allowed().bits & _ALL_BYTES
        lexemes[regex] = _Lexeme(lark, first)
    return lexemes


# A rule, and the bytes barred before it.
_Use = tuple[str, int]


class _Translator:
    def __init__(self, rules: Rules, lexemes: dict[Terminal, _Lexeme]) -> None:
        self._rules = rules
        self._lexemes = lexemes
        self._first, self._nullable = self._first_bytes()
        self._names: dict[tuple[object, ...], str] = {}
        self._definitions: dict[str, str] = {}
        # What each use can leave barred, and the rule for that. It grows to a fixed point.
        self._exits: dict[_Use, dict[int, str]] = {}
        self._readers: dict[_Use, dict[_Use, None]] = defaultdict(dict)
        self._stale: deque[_Use] = deque()

    def translate(self, start: str) -> str:
        exits = self._exits_of((start, 0))
        while self._stale:
            self._expand(self._stale.pop())
        if not exits:
            raise bad_grammar("no text matches it")
        lines = [f"{name}: {body}" for name, body in self._definitions.items()]
        return "\n".join([f"{BYTE_MODE}start: {' | '.join(exits.values())}", *lines])

    def _expand(self, use: _Use) -> None:
        rule, barred = use
        bodies: dict[int, list[str]] = defaultdict(list)
        for number, symbols in enumerate(self._rules[rule]):
            heads = {barred: ""}  # the symbols so far in Lark, by what they leave barred
            for position, symbol in enumerate(symbols):
                ways: dict[int, list[str]] = defaultdict(list)
                for before, head in heads.items():
                    for after, name in self._variants(symbol, before, use).items():
                        ways[after].append(f"{head} {name}")
                heads = {
                    after: self._define("r", (use, after, number, position), " | ".join(options))
                    if len(options) > 1
                    else options[0]
                    for after, options in ways.items()
                }
            for after, head in heads.items():
                bodies[after].append(head or '""')

        exits = self._exits[use]
        if bodies.keys() - exits.keys():
            self._stale.extendleft(r for r in self._readers[use] if r not in self._stale)
        for after, options in bodies.items():
            exits[after] = self._define("r", (use, after), " | ".join(options))

    def _variants(self, symbol: Symbol, barred: int, reader: _Use) -> dict[int, str]:
        """The Lark names for `symbol` where `barred` cannot come next, by what they bar."""
        if isinstance(symbol, str):
            use = symbol, barred if symbol in self._nullable else barred & self._first[symbol]
            self._readers[use][reader] = None
            return self._exits_of(use)
        lark, first, bars = self._lexemes[symbol]
        if not first & ~barred:
            return {}
        if clash := first & barred:
            lark += f" & /(?s:[^{escape(bytes(b for b in range(256) if clash >> b & 1))}].*)/"
        return {bars: self._define("T", (symbol, clash), lark)}

    def _exits_of(self, use: _Use) -> dict[int, str]:
        if use not in self._exits:
            self._exits[use] = {}
            self._stale.append(use)
        return self._exits[use]

    def _define(self, kind: str, key: tuple[object, ...], body: str) -> str:
        name = self._names.setdefault(key, f"{kind}{len(self._names)}")
        if len(self._names) > MAX_RULES:
            raise bad_grammar(f"it needs more than the limit of {MAX_RULES} rules")
        self._definitions[name] = body
        return name

    def _first_bytes(self) -> tuple[dict[Symbol, int], set[str]]:
        """The bytes that each symbol can start with, and the rules that can be empty."""
        first: dict[Symbol, int] = {name: 0 for name in self._rules}
        first.update((terminal, lexeme.first) for terminal, lexeme in self._lexemes.items())
        nullable: set[str] = set()
        previous = None
        while previous != (state := (list(first.values()), len(nullable))):
            previous = state
            for name, alternatives in self._rules.items():
                for symbols in alternatives:
                    for symbol in symbols:
                        first[name] |= first[symbol]
                        if symbol not in nullable:
                            break
                    else:
                        nullable.add(name)
        return first, nullable

"""A context-free grammar over characters, and the parser that GBNF and plain Lark share."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.charsets import Chars

_ESCAPED = '"\\' + "".join(map(chr, range(0x20)))


class Node(NamedTuple):
    """All of its parts in a row, or any one of them, so many times. Parts are nodes by number."""

    kind: Literal["all", "any"] = "all"
    parts: tuple[int, ...] = ()
    least: int = 1
    most: int | None = 1


class Lexeme(NamedTuple):
    kind: Literal["rule", "name", "leaf", "count", "(", "(=", ")", "|", "end"]
    value: Any = None
    line: int = 0


class Rules:
    def __init__(self) -> None:
        self.nodes: list[Node | Chars] = []
        self.names: dict[str, int] = {}
        self.leaves: set[int] = set()  # the literals, classes and regexes of the source
        self._numbers: dict[Node | Chars, int] = {}

    def add(self, node: Node | Chars) -> int:
        if isinstance(node, Node) and len(node.parts) == 1 and node.least == node.most == 1:
            return node.parts[0]
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def add_regex(self, tree: syntax.Node) -> int:
        match tree:
            case Chars():
                return self.add(tree)
            case syntax.Group(body, is_atomic=False):
                return self.add_regex(body)
            case syntax.Sequence(parts):
                return self.add(Node("all", tuple(map(self.add_regex, parts))))
            case syntax.Choice(parts):
                return self.add(Node("any", tuple(map(self.add_regex, parts))))
            case syntax.Repeat(body, least, most):
                return self.repeat(self.add_regex(body), least, most)
        raise ValueError("a grammar's regex cannot look around")

    def repeat(self, part: int, least: int, most: int | None) -> int:
        return self.add(Node() if most == 0 else Node("all", (part,), least, most))

    def named(self, name: str) -> int:
        if name not in self.names:
            self.names[name] = len(self.nodes)
            self.nodes.append(Node())
        return self.names[name]

    def escape_for_json(self) -> None:
        """Make it the grammar of its texts as they stand within a JSON string."""
        for number, chars in enumerate(self.nodes[:]):
            if isinstance(chars, Chars) and (escaped := [c for c in _ESCAPED if c in chars]):
                # The characters of an escape must not be taken for ones that need escaping.
                self._numbers.clear()
                texts = (json.dumps(char)[1:-1] for char in escaped)
                options = [self.add_regex(literal(text)) for text in texts]
                plain = chars - Chars.of(_ESCAPED)
                self.nodes[number] = Node(
                    "any", (*options, *[self.add(plain)] * bool(plain.ranges))
                )
        self._numbers.clear()

    def parts(self, number: int) -> tuple[int, ...]:
        node = self.nodes[number]
        return node.parts if isinstance(node, Node) else ()

    def below(self, root: int) -> list[int]:
        """The nodes that `root` reaches, each after its parts unless they lead back to it."""
        order, seen, path = [], {root}, [(root, iter(self.parts(root)))]
        while path:
            part = next((part for part in path[-1][1] if part not in seen), None)
            if part is None:
                order.append(path.pop()[0])
            else:
                seen.add(part)
                path.append((part, iter(self.parts(part))))
        return order


def literal(text: str) -> syntax.Node:
    text.encode()  # which refuses a surrogate
    return syntax.Sequence(tuple(Chars(((ord(char), ord(char)),)) for char in text))


def bounds(count: str) -> tuple[int, int | None]:
    """Those of `*`, `+` or `?`, or of one or two numbers in braces."""
    if count in syntax.QUANTIFIERS:
        return syntax.QUANTIFIERS[count]
    least, comma, most = "".join(count.split()).strip("~{}").partition(",")
    return int(least or 0), (int(most) if most else None) if comma else int(least)


def parse(lexemes: Iterable[Lexeme], start: str) -> Rules:
    """Raises `ValueError` with the cause. As in llama.cpp, the last rule of a name wins."""
    parser = _Parser(iter(lexemes))
    defined = set()
    while parser.ahead.kind != "end":
        defined.add(parser.rule())
    if missing := [name for name in (start, *parser.rules.names) if name not in defined]:
        raise ValueError(f"there is no rule {missing[0]!r}")
    return parser.rules


class _Parser:
    def __init__(self, lexemes: Iterator[Lexeme]) -> None:
        self.rules = Rules()
        self.ahead = next(lexemes)
        self._lexemes = lexemes

    def rule(self) -> str:
        if self.ahead.kind != "rule":
            self._fail("an unopened group" if self.ahead.kind == ")" else "text outside a rule")
        name = self._take().value
        number = self.rules.named(name)
        self.rules.nodes[number] = Node("all", (self._choice(0),))
        return name

    def _choice(self, depth: int) -> int:
        if depth > syntax.MAX_DEPTH:
            self._fail(f"groups nested deeper than the limit of {syntax.MAX_DEPTH}")
        options = [self._sequence(depth)]
        while self.ahead.kind == "|":
            self._take()
            options.append(self._sequence(depth))
        return self.rules.add(Node("any", tuple(options)))

    def _sequence(self, depth: int) -> int:
        parts: list[int] = []
        while self.ahead.kind not in ("|", ")", "rule", "end"):
            match self._take():
                case Lexeme("name", name):
                    parts.append(self.rules.named(name))
                case Lexeme("leaf", tree):
                    parts.append(self.rules.add_regex(tree))
                    self.rules.leaves.add(parts[-1])
                case Lexeme("count", (least, most), line):
                    if not parts or (most is not None and most < least):
                        raise ValueError(f"a bad repetition in line {line}")
                    parts.append(self.rules.repeat(parts.pop(), least, most))
                case Lexeme(opener, line=line):
                    group = self._choice(depth + 1)
                    # xgrammar's `(=...)` only tells its matcher what is sure to follow a rule.
                    parts += [group] if opener == "(" else []
                    if self.ahead.kind != ")":
                        raise ValueError(f"an unclosed group in line {line}")
                    self._take()
        return self.rules.add(Node("all", tuple(parts)))

    def _take(self) -> Lexeme:
        taken, self.ahead = self.ahead, next(self._lexemes)
        return taken

    def _fail(self, what: str) -> NoReturn:
        raise ValueError(f"{what} in line {self.ahead.line}")

"""Choosing a grammar's terminals, so that llguidance matches just the grammar's language.

llguidance's lexer reads on while any terminal that the parser expects can, and never goes back.
With `word ::= [a-z]+` as a terminal it could never read the "end" after a word. Single characters
are always safe, but make masks slow. So we begin with the largest parts that have no recursion,
and take apart each terminal that could read on where another should end.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

from vllm_aici.generation.grammars.rules import Node, Rules
from vllm_aici.generation.matcher import which_match_something
from vllm_aici.generation.regexes.automaton import bits_of
from vllm_aici.generation.regexes.charsets import ANY, ASCII, Chars
from vllm_aici.generation.regexes.terminals import literal

_MAX_HEIGHT = 100  # of a terminal, which llguidance builds by recursion
_MAX_ROUNDS = 12  # after which every terminal is a single character


class _Edges(NamedTuple):
    """What a node's texts can begin with, end with and hold. Each is a set of bits."""

    may_be_empty: bool = False
    first: int = 0
    last: int = 0
    every: int = 0


def to_lark(rules: Rules, start: str) -> str:
    """Raises `ValueError` for a rule that can never end."""
    root = rules.names[start]
    _check_ends(rules, root)
    regular = _regular_nodes(rules, root)
    if root not in regular:
        _join_regular_parts(rules, root, regular)
    writer = _Writer(rules, root, regular)
    for _ in range(_MAX_ROUNDS):
        if not (overrunning := writer.overrunning()):
            return writer.lark()
        regular -= overrunning
    regular &= {number for number in regular if isinstance(rules.nodes[number], Chars)}
    return writer.lark()


def swallows(rules: Rules, start: str, terminals: set[int]) -> bool:
    """Whether one of these terminals would always read on into one that should follow it."""
    root = rules.names[start]
    whole = {part for terminal in terminals for part in rules.below(terminal)}
    return _Writer(rules, root, whole & _regular_nodes(rules, root)).swallows()


def _check_ends(rules: Rules, root: int) -> None:
    order = rules.below(root)
    can_end = dict.fromkeys(order, False)

    def ends(number: int) -> bool:
        if isinstance(node := rules.nodes[number], Chars):
            return bool(node.ranges)
        return not node.least or (all if node.kind == "all" else any)(map(can_end.get, node.parts))

    _settle(can_end, order, ends)
    names = {number: name for name, number in rules.names.items()}
    if endless := [names[number] for number in order if number in names and not can_end[number]]:
        cause = "give it an alternative without recursion"
        raise ValueError(f"the rule {endless[0]!r} never ends: {cause}")


def _regular_nodes(rules: Rules, root: int) -> set[int]:
    heights: dict[int, int] = {}
    for number in rules.below(root):
        height = 1 + max((heights.get(p, _MAX_HEIGHT) for p in rules.parts(number)), default=0)
        if height <= _MAX_HEIGHT:
            heights[number] = height
    return set(heights)


def _join_regular_parts(rules: Rules, root: int, regular: set[int]) -> None:
    """Within each recursive node, make one node of the parts that can be one terminal."""
    for number in rules.below(root):
        if number in regular or isinstance(node := rules.nodes[number], Chars):
            continue
        parts = node.parts if node.kind == "all" else sorted(node.parts, key=regular.__contains__)
        joined: list[int] = []
        for is_regular, run in [(k, tuple(run)) for k, run in groupby(parts, regular.__contains__)]:
            if is_regular:
                regular.add(whole := rules.add(Node(node.kind, run)))
            joined += [whole] if is_regular else run
        rules.nodes[number] = node._replace(parts=tuple(joined))


class _Writer:
    """A node in `whole` is a terminal, or part of one. The others are rules."""

    def __init__(self, rules: Rules, root: int, whole: set[int]) -> None:
        self._rules = rules
        self._root = root
        self._whole = whole
        self._order = rules.below(root)
        self._chars = self._edges(self._order, self._edges_of_class)
        self._definitions = "\n".join(
            f"T{number}: {self._body(number, in_terminal=True)}"
            for number in self._order
            if number in whole
        )

    def lark(self) -> str:
        rules = (f"r{n}: {self._body(n, in_terminal=False)}" for n in self._reached()[0])
        return "\n".join([f"start: {self._name(self._root)}", *rules, self._definitions])

    def overrunning(self) -> set[int]:
        """The terminals that may read on into what follows another, or themselves."""
        rules, terminals = self._reached()
        chars = [self._chars[number] for number in terminals]
        first, follow = self._succession(rules, terminals)
        after = [_union(chars[i].first for i in bits_of(following)) for following in follow]
        probes = {}
        for i, rivals in enumerate(_rivals(first, follow, chars)):
            endings = [
                f"(T{terminals[j]} & /{ANY}+/) /{_as_class(after[j])}/"
                for j in bits_of(rivals)
                if chars[j].first & chars[i].first and after[j] & chars[i].every
            ]
            if endings and isinstance(self._rules.nodes[terminals[i]], Node):
                probes[terminals[i]] = f"T{terminals[i]} & (({' | '.join(endings)}) /{ANY}*/)"
        answers = which_match_something([*probes.values()], self._definitions)
        return {n for n, answer in zip(probes, answers, strict=True) if answer is not False}

    def swallows(self) -> bool:
        rules, terminals = self._reached()
        _, follow = self._succession(rules, terminals)
        exits = [
            f"(T{number} /{_as_class(first)}/) & ~T{number}"
            for number, following in zip(terminals, follow, strict=True)
            for first in {self._chars[terminals[i]].first for i in bits_of(following)}
            if first and not first & ~self._chars[number].last
        ]
        return False in which_match_something(exits, self._definitions)

    def _reached(self) -> tuple[list[int], list[int]]:
        """The rules and the terminals that the parser meets."""
        reached, todo = {self._root}, [self._root]
        while todo:
            if (number := todo.pop()) not in self._whole:
                todo += (new := {*self._rules.parts(number)} - reached)
                reached |= new
        order = [number for number in self._order if number in reached]
        return [n for n in order if n not in self._whole], [n for n in order if n in self._whole]

    def _succession(self, rules: list[int], terminals: list[int]) -> tuple[int, list[int]]:
        """The terminals that can come first, and those that can follow each."""
        known = {
            number: _Edges(self._chars[number].may_be_empty, 1 << i, 1 << i)
            for i, number in enumerate(terminals)
        }
        edges = self._edges([*terminals, *rules], known.get)
        follow = [0] * len(terminals)
        for number in rules:
            node = self._rules.nodes[number]
            assert isinstance(node, Node)
            ahead = 0 if node.most == 1 else edges[number].first
            for part in reversed(node.parts) if node.kind == "all" else ():
                for i in bits_of(edges[part].last if ahead else 0):
                    follow[i] |= ahead
                ahead = edges[part].first | ahead * edges[part].may_be_empty
        return edges[self._root].first, follow

    def _edges(
        self, order: list[int], of_leaf: Callable[[int], _Edges | None]
    ) -> dict[int, _Edges]:
        edges = {number: of_leaf(number) or _Edges() for number in order}

        def of_node(number: int) -> _Edges:
            node = self._rules.nodes[number]
            assert isinstance(node, Node)
            parts = [edges[part] for part in node.parts]
            in_a_row = node.kind == "all"
            return _Edges(
                not node.least or (all if in_a_row else any)(p.may_be_empty for p in parts),
                _union(part.first for part in (_opening(parts) if in_a_row else parts)),
                _union(part.last for part in (_opening(parts[::-1]) if in_a_row else parts)),
                _union(part.every for part in parts),
            )

        _settle(edges, [number for number in order if not of_leaf(number)], of_node)
        return edges

    def _edges_of_class(self, number: int) -> _Edges | None:
        """Characters beyond ASCII share one bit, since the lexer commits at their first byte."""
        if not isinstance(chars := self._rules.nodes[number], Chars):
            return None
        bits = _union((2 << min(high, 128)) - (1 << min(low, 128)) for low, high in chars.ranges)
        return _Edges(False, bits, bits, bits)

    def _name(self, number: int) -> str:
        return f"T{number}" if number in self._whole else f"r{number}"

    def _body(self, number: int, in_terminal: bool) -> str:
        if isinstance(node := self._rules.nodes[number], Chars):
            return f"/{node}/"
        if node.kind == "any":
            return " | ".join(map(self._name, node.parts))
        if not node.least == node.most == 1:
            return f"{self._name(node.parts[0])}{{{node.least},{node.most or ''}}}"
        if in_terminal and all(text := list(map(self._character, node.parts))):
            return literal("".join(text))
        return " ".join(map(self._name, node.parts)) or '""'

    def _character(self, number: int) -> str:
        match self._rules.nodes[number]:
            case Chars(((low, high),)) if low == high:
                return chr(low)
        return ""


def _rivals(first: int, follow: list[int], chars: list[_Edges]) -> list[int]:
    """For each terminal, those that the parser may expect at the same place."""
    rivals = [first * (first >> i & 1) for i in range(len(follow))]
    joined: defaultdict[int, int] = defaultdict(int)  # for a terminal, what has been passed on
    is_settled = False
    while not is_settled:
        is_settled = True
        for i, own in enumerate(chars):
            # Two terminals that match the same text lead on to what follows either.
            twins = (
                j
                for j in bits_of(rivals[i])
                if chars[j].first & own.first and chars[j].last & own.last
            )
            if (expected := follow[i] | _union(follow[j] for j in twins)) != joined[i]:
                joined[i], is_settled = expected, False
                for k in bits_of(follow[i]):
                    rivals[k] |= expected
    return rivals


def _settle(values: dict, order: list[int], compute: Callable[[int], object]) -> None:
    """Compute each value from the others again and again, until none changes."""
    before = None
    while values != before:
        before = dict(values)
        for number in order:
            values[number] = compute(number)


def _opening(parts: list[_Edges]) -> Iterator[_Edges]:
    """The parts up to the first that cannot be empty."""
    for part in parts:
        yield part
        if not part.may_be_empty:
            return


def _as_class(bits: int) -> Chars:
    chars = Chars.spanning((bit, bit) for bit in bits_of(bits) if bit < 128)
    return chars | ~ASCII if bits >> 128 else chars


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)

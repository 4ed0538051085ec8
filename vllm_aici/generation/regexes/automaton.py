"""A regex as a finite automaton over characters, made as far as it is walked.

Each set of characters in the regex is a *place*, with a bit of its own. A state is the places that
may come next, and `_END` if the text is a match. State 0 matches nothing.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from vllm_aici.generation.regexes.charsets import Chars
from vllm_aici.generation.regexes.syntax import Choice, Group, Node, Repeat, Sequence

_END = 1
_MAX_NODES = 512  # with repetitions written out
_MAX_STATES = 64  # that `loop` looks at


class Loop(NamedTuple):
    """A text of `inner` characters that ends in a `last` one leads back to its state, or to 0."""

    inner: Chars
    last: Chars


class _Part(NamedTuple):
    may_be_empty: bool = True
    first: int = 0
    last: int = 0


class Automaton:
    def __init__(self, tree: Node) -> None:
        """Raises `ValueError` if the regex is not regular, or is too large."""
        self._places = [Chars()]
        self._follow = [0]
        self._nodes = 0
        self.start = self._join(self._add(tree), _Part(False, _END)).first
        self.after = lru_cache(1024)(self._after)

    def _after(self, state: int, char: str) -> int:
        following = 0
        for place in bits_of(state):
            if char in self._places[place]:
                following |= self._follow[place]
        return following

    def loop(self, home: int) -> Loop | None:
        """What keeps a text in the state `home`, though not all that does."""
        kinds = self._kinds()
        moves: dict[int, list[int]] = {}
        todo = [home]
        while todo:
            if (state := todo.pop()) and state not in moves:
                if len(moves) == _MAX_STATES:
                    return None
                moves[state] = [self.after(state, chr(kind.ranges[0][0])) for kind in kinds]
                todo += moves[state]
        circle = {home}  # the states that can return to it
        while more := {s for s, to in moves.items() if s not in circle and circle & {*to}}:
            circle |= more
        inner, last, returns = Chars(), Chars(), False
        for index, kind in enumerate(kinds):
            targets = {moves[state][index] for state in circle} - {0}
            if targets <= circle:
                inner |= kind
            if targets <= {home}:
                last |= kind
                returns |= bool(targets)
        return Loop(inner, last) if returns else None

    def _kinds(self) -> list[Chars]:
        """The sets of characters that no place tells apart."""
        kinds = [~Chars()]
        for chars in set(self._places):
            kinds = [part for kind in kinds for part in (kind & chars, kind - chars) if part.ranges]
        return kinds

    def _add(self, node: Node) -> _Part:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise ValueError("the regex is too large")
        part = _Part()
        match node:
            case Chars():
                self._places.append(node)
                self._follow.append(0)
                bit = 1 << len(self._places) - 1
                return _Part(False, bit, bit)
            case Group(body, is_atomic=False):
                return self._add(body)
            case Sequence(parts):
                for each in parts:
                    part = self._join(part, self._add(each))
                return part
            case Choice(parts):
                empty, first, last = zip(*map(self._add, parts), strict=True)
                return _Part(any(empty), sum(first), sum(last))
            case Repeat(body, least, most):
                copies = max(least, 1) if most is None else most
                for count in range(1, copies + 1):
                    copy = self._add(body)
                    if most is None and count == copies:
                        self._join(copy, copy)
                    is_optional = copy.may_be_empty or count > least
                    part = self._join(part, copy._replace(may_be_empty=is_optional))
                return part
        raise ValueError("the regex is not regular")

    def _join(self, before: _Part, after: _Part) -> _Part:
        for place in bits_of(before.last):
            self._follow[place] |= after.first
        return _Part(
            before.may_be_empty and after.may_be_empty,
            before.first | after.first * before.may_be_empty,
            after.last | before.last * after.may_be_empty,
        )


def bits_of(number: int) -> Iterator[int]:
    while number:
        yield (highest := number.bit_length() - 1)
        number ^= 1 << highest

"""From a regex's tree to a Lark terminal.

llguidance has no look-around, but it can intersect and complement, which says the same outside a
repetition. Whatever else it cannot say is left out, so that the terminal matches more than the
regex does, and a check has the last word.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from vllm_aici.generation.matcher import which_match_something
from vllm_aici.generation.regexes.charsets import ANY, Chars
from vllm_aici.generation.regexes.syntax import (
    END,
    LAST_LINE_END,
    START,
    Boundary,
    Choice,
    Group,
    Look,
    Node,
    Reference,
    Repeat,
    Sequence,
    walk,
)

Spelling = Callable[[Chars], str]

_EMPTY = "/(?:)/"
# Each look-around, and each choice that holds one, nests the terminal and may double its size.
_MAX_SPLITS = 12


class Terminal(NamedTuple):
    lark: str
    is_exact: bool


def terminal(node: Node, spell: Spelling = str, anywhere: bool = False) -> Terminal:
    """The texts that `node` matches in full, or `anywhere` within. `spell` encodes characters."""
    writer = _Writer(spell)
    margin = writer.anything if anywhere else ""
    return Terminal(writer.write(margin, [node], margin, sees_start=True), writer.is_exact)


def literal(text: str) -> str:
    """The terminal for just this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def has_match(lark: str) -> bool | None:
    """None if that is too hard to tell. Only an intersection or an empty class can lack one."""
    return which_match_something([lark])[0] if "&" in lark or str(Chars()) in lark else True


def backtracking(
    node: Node, spell: Spelling = str, assertion: Callable[[Look | Boundary], str] | None = None
) -> str:
    """The whole of `node`, for an engine that has look-around and back-references.

    `assertion` may spell one in a way of its own, and groups then keep their names.
    """

    def write(node: Node) -> str:
        match node:
            case Look() | Boundary() if assertion and (spelled := assertion(node)):
                return spelled
            case Look(body, is_behind, is_negative):
                return f"(?{'<' * is_behind}{'!' if is_negative else '='}{write(body)})"
            case Group(body, name=name) if assertion and name:
                return f"(?P<{name}>{write(body)})"
            case Group(body, is_atomic):
                return f"({'?>' * is_atomic}{write(body)})"
            case Boundary(is_negative):
                return r"\B" if is_negative else r"\b"
            case Reference(number, _, ignores_case):
                return f"(?{'i' * ignores_case}:\\{number})"
            case Repeat(is_lazy=True):
                return _regular(node, write, spell) + "?"
        return _regular(node, write, spell)

    return write(node)


def is_regular(node: Node) -> bool:
    return not any(map(_is_irregular, walk(node)))


def needs_backtracking(node: Node) -> bool:
    return any(_is_irregular(part) and part not in (START, END) for part in walk(node))


def _is_irregular(node: Node) -> bool:
    is_atomic = isinstance(node, Group) and node.is_atomic
    return is_atomic or isinstance(node, Look | Boundary | Reference)


def _regular(node: Node, write: Callable[[Node], str], spell: Spelling) -> str:
    match node:
        case Sequence(parts):
            return "".join(map(write, parts))
        case Choice(parts):
            return f"(?:{'|'.join(map(write, parts))})"
        case Repeat(body, least, most):
            return f"(?:{write(body)}){{{least},{'' if most is None else most}}}"
    assert isinstance(node, Chars)
    return spell(node)


class _Writer:
    def __init__(self, spell: Spelling) -> None:
        self._spell = spell
        self._splits = 0
        self._copies = 0
        self.anything = f"/{spell(ANY)}*/"
        self.is_exact = True

    def write(self, before: str, nodes: list[Node], after: str, sees_start: bool) -> str:
        """`nodes` between two terminals. With `sees_start`, `before` is all of the text so far."""
        run = ""
        ahead = nodes[::-1]
        while ahead:
            node = ahead.pop()
            if is_regular(node):
                run += self._relaxed(node)
                continue
            if isinstance(node, Sequence):
                ahead += node.parts[::-1]
                continue
            if isinstance(node, Group) and not node.is_atomic:
                ahead.append(node.body)
                continue
            before, run = _join(before, run and f"/{run}/"), ""
            if node == START and sees_start and before in ("", self.anything):
                before = ""
            elif not ahead and (node == END or (node == LAST_LINE_END and not after)):
                after = ""
            elif self._splits >= _MAX_SPLITS:
                run = self._relaxed(node)
            elif options := _options(node):
                self._splits += 1
                rests = ([option, *ahead[::-1]] for option in options)
                return f"({' | '.join(self.write(before, r, after, sees_start) for r in rests)})"
            elif not isinstance(node, Look) or not (seen := self._look(node, before, sees_start)):
                run = self._relaxed(node)
            elif node.is_behind:
                before = f"({before or _EMPTY} & {seen})"
            else:
                rest = self.write("", ahead[::-1], after, sees_start and not before)
                return _join(before, f"({rest} & {seen})")
        return _join(before, run and f"/{run}/", after) or _EMPTY

    def _look(self, look: Look, before: str, sees_start: bool) -> str | None:
        """What the text before or after `look` must match, if that can be said exactly."""
        if look.is_behind and not (sees_start and is_regular(look.body)):
            return None
        self._splits += 1
        was_exact, self.is_exact = self.is_exact, True
        margins = (self.anything, "") if look.is_behind else ("", self.anything)
        seen = self.write(margins[0], [look.body], margins[1], sees_start and not before)
        is_exact, self.is_exact = self.is_exact, was_exact
        return f"{'~' * look.is_negative}({seen})" if is_exact else None

    def _relaxed(self, node: Node) -> str:
        self.is_exact &= not _is_irregular(node)
        match node:
            case Look() | Boundary():
                return ""
            case Group(body):
                return self._relaxed(body)
            case Reference(_, body, ignores_case):
                self._copies += 1
                if ignores_case or self._copies > _MAX_SPLITS:
                    return self._spell(ANY) + "*"
                return f"(?:{self._relaxed(body)})?"
        return _regular(node, self._relaxed, self._spell)


def _options(node: Node) -> tuple[Node, ...]:
    match node:
        case Choice(parts):
            return parts
        case Repeat(body, 0, 1):
            return body, Sequence()
    return ()


def _join(*terminals: str) -> str:
    return " ".join(filter(None, terminals))

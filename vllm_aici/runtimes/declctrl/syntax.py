"""The shape of a program. Whatever can be checked before it runs is checked here."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from vllm_aici import isolation
from vllm_aici.controller.checks import MAX_ITEMS
from vllm_aici.errors import ControllerError
from vllm_aici.generation.regexes import searcher
from vllm_aici.protocol import Name
from vllm_aici.text import check_keys, decode_text

PROMPT_LABEL = "prompt"
Limit = Annotated[int, Meta(ge=0)]


class Node(Struct, frozen=True, forbid_unknown_fields=True):
    """Unknown fields are refused: a misspelt `rx` would otherwise lift the constraint."""


class OneOf(Node, frozen=True, rename="pascal"):
    """An object whose single key names its kind."""

    def __post_init__(self) -> None:
        if len(self._present()) != 1:
            raise ValueError(f"Expected exactly one of {', '.join(self.__struct_encode_fields__)}")

    @property
    def node(self) -> Node:
        return self._present()[0]

    def _present(self) -> list[Node]:
        return [node for node in msgspec.structs.astuple(self) if node is not None]


class String(Node, frozen=True):
    text: str = field(name="str")


class Var(Node, frozen=True):
    var: Name
    special: bool = False  # its value may spell special tokens


class Current(Node, frozen=True):
    pass


class Concat(Node, frozen=True):
    parts: builtins.list[Expr]
    list: bool = False


class IfEq(Node, frozen=True):
    a: Expr
    b: Expr
    eq: Expr
    neq: Expr


class Extract(Node, frozen=True):
    source: Expr = field(name="from")
    rx: str
    template: str | None = None
    list: bool = False

    def __post_init__(self) -> None:
        isolation.require_private()  # it may backtrack without end
        try:
            searcher(self.rx)
        except ValueError as error:
            raise ValueError(f"Invalid regex {self.rx!r}: {error}") from None


class Expr(OneOf, frozen=True):
    string: String | None = None
    var: Var | None = None
    current: Current | None = None
    concat: Concat | None = None
    if_eq: IfEq | None = None
    extract: Extract | None = None


class Set(Node, frozen=True):
    var: Name
    expr: Expr


class Stmt(Node, frozen=True, rename="pascal"):
    set: Set


class TextStep(Node, frozen=True, kw_only=True):
    label: str | None = None
    tag: str | None = None  # accepted, with no effect
    stmts: list[Stmt] = []


class Fixed(TextStep, frozen=True):
    text: Expr
    following: str | None = None


class Choose(TextStep, frozen=True):
    options: Expr


class Inner(Node, frozen=True):
    after: Annotated[str, Meta(min_length=1)]
    options: Expr


class Gen(TextStep, frozen=True):
    rx: str | None = None
    yacc: str | None = None
    inner: list[Inner] = []
    stop_at: str | None = None
    max_tokens: Limit | None = None
    max_words: Limit | None = None
    max_bytes: Limit | None = None
    mask_tags: list[str] | None = None  # accepted, with no effect

    def __post_init__(self) -> None:
        if (self.rx is not None) + (self.yacc is not None) + bool(self.inner) > 1:
            raise ValueError("Expected at most one of rx, yacc, inner")


class Fork(Node, frozen=True):
    branches: Annotated[list[Annotated[list[AnyStep], Meta(min_length=1)]], Meta(min_length=2)]


class Wait(Node, frozen=True):
    vars: Annotated[list[Name], Meta(max_length=MAX_ITEMS)]


class Stop(Node, frozen=True):
    pass


class AnyStep(OneOf, frozen=True):
    fixed: Fixed | None = None
    choose: Choose | None = None
    gen: Gen | None = None
    fork: Fork | None = None
    wait: Wait | None = None
    stop: Stop | None = None


class _Program(Struct):
    steps: list[AnyStep]


_DECODER = msgspec.json.Decoder(_Program)


def parse(source: bytes) -> list[AnyStep]:
    try:
        text = decode_text(source, "it")
        check_keys(text)
        source = text.encode()
        steps = _DECODER.decode(source).steps
        _check_labels(steps, {PROMPT_LABEL}, "$.steps")
    except (msgspec.DecodeError, ValueError) as error:
        # msgspec counts bytes, and people count lines.
        message = re.sub(r"\(byte (\d+)\)$", lambda m: _line(source, int(m[1])), str(error))
        raise ControllerError(f"invalid DeclCtrl program: {message}") from None
    except RecursionError:
        raise ControllerError("invalid DeclCtrl program: nested too deeply") from None
    return steps


def labels_followed(steps: Iterable[Node]) -> set[str]:
    """The labels that `steps` may go back to."""
    labels = set()
    for step in steps:
        if isinstance(step, Fixed) and step.following is not None:
            labels.add(step.following)
        elif isinstance(step, Fork):
            labels |= labels_followed(inner.node for branch in step.branches for inner in branch)
    return labels


def _check_labels(steps: list[AnyStep], known: set[str], path: str) -> set[str]:
    """Return the labels that some path through `steps` has set."""
    known = set(known)
    for index, step in enumerate(steps):
        node, here = step.node, f"{path}[{index}]"
        if isinstance(node, Fixed) and node.following is not None and node.following not in known:
            raise ValueError(
                f"No earlier step has the label {node.following!r} - at `{here}.Fixed.following`"
            )
        if isinstance(node, TextStep) and node.label is not None:
            known.add(node.label)
        elif isinstance(node, Fork):
            known = set().union(
                *(
                    _check_labels(branch, known, f"{here}.Fork.branches[{number}]")
                    for number, branch in enumerate(node.branches)
                )
            )
    return known


def _line(source: bytes, offset: int) -> str:
    lines = source[:offset].decode(errors="replace").split("\n")
    return f"(line {len(lines)}, column {len(lines[-1]) + 1})"

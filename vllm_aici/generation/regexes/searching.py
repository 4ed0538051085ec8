"""A pattern as the `regex` module runs it, which unlike `re` can tell that a match has begun."""

import math
from functools import partial
from typing import NamedTuple

import regex

from vllm_aici import isolation
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.charsets import Chars, shorthand
from vllm_aici.generation.regexes.syntax import END, LAST_LINE_END, START, Boundary, Look
from vllm_aici.generation.regexes.terminals import backtracking

# Python's `\w`. Its 700 ranges would take milliseconds to compile wherever it stands.
_WORD = r"\p{L}\p{N}_"
_MANY_RANGES = 500
_ANY = "(?s:.)"
# A pattern may run beside other runs if it is this short, and one try takes so few steps at worst.
_MAX_SHARED_CHARS, _MAX_SHARED_STEPS = 256, 10_000


class Searcher(NamedTuple):
    whole: "regex.Pattern[str]"  # for a complete text
    growing: "regex.Pattern[str]"  # for partial matches: no assertion answers at the text's end
    looks_behind: list[Look]  # those that look further than `^` and `\b` do


@isolation.salted_cache(256)
def searcher(pattern: str, ignore_case: bool = False) -> Searcher:
    """Raises `ValueError` with the cause. One that may backtrack far needs a private sandbox."""
    if len(pattern) > _MAX_SHARED_CHARS:
        isolation.require_private()
    tree = syntax.parse(pattern, ignore_case=ignore_case, to_write=False)
    if math.prod(_worst_case(tree)) > _MAX_SHARED_STEPS:
        isolation.require_private()
    try:
        whole, growing = (
            regex.compile(backtracking(tree, _spell, partial(_assertion, waits=waits)))
            for waits in (False, True)
        )
    except regex.error as error:
        raise ValueError(error.msg) from None  # type: ignore[attr-defined]
    looks = (node for node in syntax.walk(tree) if isinstance(node, Look) and node != START)
    return Searcher(whole, growing, [look for look in looks if look.is_behind])


def _worst_case(node: syntax.Node) -> tuple[float, float]:
    """At least as many as the ways in which `node` can be tried, and the steps of the longest."""
    match node:
        case syntax.Sequence(parts) | syntax.Choice(parts) if parts:
            ways, steps = zip(*map(_worst_case, parts), strict=True)
            is_choice = isinstance(node, syntax.Choice)
            return (sum(ways), max(steps)) if is_choice else (math.prod(ways), sum(steps))
        case syntax.Repeat(body, least, int(most)) if most <= _MAX_SHARED_STEPS:
            each, length = _worst_case(body)
            # Either cap alone puts the result past the limit, and keeps it a float.
            paths = min(each, _MAX_SHARED_STEPS + 1) ** min(most, _MAX_SHARED_STEPS.bit_length())
            return (most - least + 1) * paths, max(1, most) * length
        case syntax.Group(body) | Look(body):
            return _worst_case(body)
        case syntax.Repeat() | syntax.Reference():
            return math.inf, math.inf
    return 1.0, 1.0


def _spell(chars: Chars) -> str:
    """Bytes that are not UTF-8 are surrogates in the text, and count as unknown characters."""
    is_negated = "\U0010ffff" in chars
    listed = ~chars if is_negated else chars
    if not listed.ranges:
        return _ANY if is_negated else str(chars)
    known = ""
    if len(listed.ranges) > _MANY_RANGES and not (shorthand("w") - listed).ranges:
        known, listed = _WORD, listed - shorthand("w")
    members = str(listed).removeprefix("[").removesuffix("]") if listed.ranges else ""
    return f"[{'^' * is_negated}{known}{members}]"


def _assertion(node: Look | Boundary, waits: bool) -> str:
    wait = f"(?={_ANY})" if waits else ""
    if isinstance(node, Boundary):
        word = "[0-9A-Z_a-z]" if node.is_ascii else f"[{_WORD}]"
        if node.is_negative:
            return f"(?:{wait}(?:(?<={word})(?={word})|(?<!{word})(?!{word})))"
        return f"(?:{wait}(?:(?<={word})(?!{word})|(?<!{word})(?={word})))"
    if node == START:
        return r"\A"
    if node in (END, LAST_LINE_END):
        ending = rf"(?:{wait}\Z)"
        return ending if node == END else rf"(?=\n?{ending})"
    if node.is_negative and not node.is_behind:
        body = backtracking(node.body, _spell, partial(_assertion, waits=waits))
        return f"(?:{wait}(?!{body}))"
    return ""

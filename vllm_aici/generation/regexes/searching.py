"""A pattern as the `regex` module runs it, which unlike `re` can tell that a match has begun."""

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


class Searcher(NamedTuple):
    whole: "regex.Pattern[str]"  # for a complete text
    growing: "regex.Pattern[str]"  # for partial matches: no assertion answers at the text's end
    looks_behind: bool  # further than `^` and `\b` do


@isolation.salted_cache(256)
def searcher(pattern: str, ignore_case: bool = False) -> Searcher:
    """Raises `ValueError` with the cause. Matching may backtrack without end."""
    tree = syntax.parse(pattern, ignore_case=ignore_case, to_write=False)
    try:
        whole, growing = (
            regex.compile(backtracking(tree, _spell, partial(_assertion, waits=waits)))
            for waits in (False, True)
        )
    except regex.error as error:
        raise ValueError(error.msg) from None  # type: ignore[attr-defined]
    looks = (node for node in syntax.walk(tree) if isinstance(node, Look) and node != START)
    return Searcher(whole, growing, any(look.is_behind for look in looks))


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

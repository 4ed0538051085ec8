"""Regexes: one parser for every dialect, a terminal for the masks, and a check for the rest."""

import re
from typing import NamedTuple

from vllm_aici import isolation
from vllm_aici.generation.matcher import BYTE_MODE, regex_terminal
from vllm_aici.generation.regexes import charsets, syntax
from vllm_aici.generation.regexes.searching import searcher
from vllm_aici.generation.regexes.terminals import has_match, terminal

__all__ = ["compile_regex", "preload", "searcher"]

# As in Rust, a pattern that begins by turning Unicode off matches bytes.
_OVER_BYTES = re.compile(r"\(\?[a-z]*-[a-z]*u[a-z]*\)")


class Compiled(NamedTuple):
    lark: str
    is_exact: bool = True  # and otherwise `lark` allows more than the regex


@isolation.salted_cache(64)
def compile_regex(pattern: str) -> Compiled:
    """Raises `RuntimeError` with the cause."""
    try:
        tree = syntax.parse(pattern)
    except ValueError as error:
        raise RuntimeError(f"bad regex {pattern[:200]!r}: {error}") from None
    if _OVER_BYTES.match(pattern):
        return Compiled(f"{BYTE_MODE}start: {regex_terminal(pattern)}")
    lark, is_exact = terminal(tree)
    if has_match(lark) is False:
        raise RuntimeError(f"bad regex {pattern[:200]!r}: it matches no text")
    return Compiled(f"start: TEXT\nTEXT: {lark}", is_exact)


def preload() -> None:
    """Work out Unicode's classes, which takes a pass over all characters for each."""
    charsets.cased_characters()
    for letter in "dsw":
        charsets.shorthand(letter)

"""Regexes: one parser for every dialect, a terminal for the masks, and a check for the rest."""

import re
from typing import NamedTuple

from vllm_aici import isolation
from vllm_aici.generation.matcher import BYTE_MODE, regex_terminal
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.check import RegexCheck
from vllm_aici.generation.regexes.terminals import has_match, needs_backtracking, terminal

# AICI's patterns could name single bytes of UTF-8, and such a one keeps that meaning.
_NAMES_BYTES = re.compile(r"(?<!\\)(\\\\)*(\\x[89a-fA-F]|\(\?[a-z]*-[a-z]*u)")
_NAMES_CHARACTERS = re.compile(r"[^\x00-\x7f]|(?<!\\)(\\\\)*(\\[uUpPN]|\(\?[a-z]*u)")


class Compiled(NamedTuple):
    lark: str
    unsaid: syntax.Node | None = None  # the whole regex, if `lark` allows more

    def checks(self, pattern: str) -> list[RegexCheck]:
        return [] if self.unsaid is None else [RegexCheck(pattern, self.unsaid)]


@isolation.salted_cache(64)
def compile_regex(pattern: str) -> Compiled:
    """Raises `RuntimeError` with the cause."""
    try:
        tree = syntax.parse(pattern)
    except ValueError as error:
        raise RuntimeError(f"bad regex {pattern[:200]!r}: {error}") from None
    names_bytes = _NAMES_BYTES.search(pattern) and not _NAMES_CHARACTERS.search(pattern)
    if names_bytes and not needs_backtracking(tree):
        return Compiled(f"{BYTE_MODE}start: {regex_terminal(pattern)}")
    lark, is_exact = terminal(tree)
    if has_match(lark) is False:
        raise RuntimeError(f"bad regex {pattern[:200]!r}: it matches no text")
    return Compiled(f"start: TEXT\nTEXT: {lark}", None if is_exact else tree)

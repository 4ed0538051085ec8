"""Holding a text to the parts of a regex that its terminal leaves out."""

import codecs
from bisect import bisect_left

import regex

from vllm_aici import isolation
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.regexes.syntax import Node
from vllm_aici.generation.regexes.terminals import backtracking

MAX_RETRIES = 256

# Unlike `\b` and `\B`, these make a partial match wait for the next character.
_BOUNDARIES = (r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))", r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))")


class RegexCheck:
    """A `Check`. A text that can still match may yet lead nowhere, so none of it is streamed."""

    pending_from = 0

    def __init__(self, pattern: str, tree: Node) -> None:
        isolation.require_private()
        self._reason = f"the regex {pattern[:200]!r}"
        self._pattern = regex.compile(backtracking(tree, _BOUNDARIES))
        self._retries = 0

    def inspect(self, text: bytes, final: bool) -> Fault | None:
        chars, _ = codecs.utf_8_decode(text)  # less a character that is not finished
        if self._is_lost(chars):
            lost = bisect_left(range(len(chars)), True, key=lambda n: self._is_lost(chars[:n]))
            start, end = len(chars[: max(0, lost - 1)].encode()), len(chars[:lost].encode())
        elif final and not self._pattern.fullmatch(chars):
            start, end = len(text), len(text) + 1
        else:
            return None
        self._retries += 1
        if self._retries > MAX_RETRIES:
            raise RuntimeError(f"no match of {self._reason} after {MAX_RETRIES} retries")
        return Fault(start, end, self._reason)

    def rewind(self, length: int) -> None:
        pass

    def _is_lost(self, chars: str) -> bool:
        return not self._pattern.fullmatch(chars, partial=True)

"""Holding a text to the parts of a regex that its terminal leaves out."""

import codecs
from bisect import bisect_left

from vllm_aici import isolation
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.regexes.searching import searcher

MAX_RETRIES = 256


class RegexCheck:
    """A `Check`. A text that can still match may yet lead nowhere, so none of it is streamed."""

    pending_from = 0

    def __init__(self, pattern: str) -> None:
        isolation.require_private()
        self._reason = f"the regex {pattern[:200]!r}"
        self._pattern = searcher(pattern).whole
        self._retries = 0

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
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

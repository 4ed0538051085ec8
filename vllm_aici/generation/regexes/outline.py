"""Outlines under a Lark grammar that is one regex: the state of that regex's automaton."""

import codecs
import re
import sys
from functools import cached_property, lru_cache

from vllm_aici import isolation
from vllm_aici.generation.outlines import Outline, Stretch, fragments
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.automaton import Automaton
from vllm_aici.generation.regexes.charsets import ASCII, Chars
from vllm_aici.vocabulary import Vocabulary

_ONE_REGEX = re.compile(r"\s*start: *(?:TEXT\nTEXT: )?/((?:\\.|[^/\\\n]){1,8000})/\s*")
_HAS_LOOP = re.compile(r"[*+]|,}")
# llguidance reads the regex itself, and must not understand it otherwise than we do.
_DOUBTFUL = re.compile(r"\(\?[^:]|\\[pP]|\[:|&&|--|~~")
_AGREED_ON_ASCII = re.compile(r"(?i)\\[dsw]")
_BEYOND_ASCII = ~ASCII
# A text that ends sooner would not make up for the automaton.
_MIN_BYTES = 8


class RegexOutliner:
    def __init__(self, vocabulary: Vocabulary, pattern: str) -> None:
        self._vocabulary = vocabulary
        self._pattern = pattern
        self._trail: list[tuple[int, int]] = []  # lengths of the text, each with its state

    def __call__(self, text: bytes) -> Outline | None:
        if len(text) < _MIN_BYTES or (states := self._states) is None:
            return None
        read, state = self._trail[-1] if self._trail else (0, states.automaton.start)
        chars, size = codecs.utf_8_decode(text[read:])
        if states.ascii_only and not chars.isascii():
            state = 0  # from here on, llguidance may be in another state than the automaton
        for char in chars if state else ():
            state = states.automaton.after(state, char)
        self._trail.append((read + size, state))
        return states.outline(state) if state and read + size == len(text) else None

    def rewind(self, length: int) -> None:
        while self._trail and self._trail[-1][0] > length:
            self._trail.pop()

    @cached_property
    def _states(self) -> "_States | None":
        return _states_of(self._vocabulary, self._pattern)


def lone_regex(lark: str) -> str | None:
    """The regex that is all of this grammar, if outlines of it would pay and can be trusted."""
    found = _ONE_REGEX.fullmatch(lark)
    return found[1] if found and _HAS_LOOP.search(lark) and not _DOUBTFUL.search(lark) else None


class _States:
    def __init__(self, vocabulary: Vocabulary, pattern: str) -> None:
        self.automaton = Automaton(syntax.parse(f"(?a){pattern}"))
        self.ascii_only = bool(_AGREED_ON_ASCII.search(pattern))
        self.outline = lru_cache(16)(self._outline)
        self._vocabulary = vocabulary

    def _outline(self, state: int) -> Outline:
        if (loop := self.automaton.loop(state)) is None:
            return Outline(state)
        index = self._vocabulary.index
        enders = fragments(self._vocabulary)
        for byte in self._bytes_outside(loop.inner):
            enders |= index.containing(bytes([byte]))
        for byte in self._bytes_outside(loop.last):
            enders |= index.ending_in(byte)
        return Outline(state, Stretch(sys.maxsize, self._vocabulary.mask_from(enders)))

    def _bytes_outside(self, chars: Chars) -> list[int]:
        """Those that may belong to a character that `chars` lacks."""
        outside = [byte for byte in range(0x80) if chr(byte) not in chars]
        if self.ascii_only or (_BEYOND_ASCII - chars).ranges:
            outside += range(0x80, 0x100)
        return outside


@isolation.salted_cache(64)
def _states_of(vocabulary: Vocabulary, pattern: str) -> _States | None:
    try:
        return _States(vocabulary, pattern)
    except ValueError:
        return None

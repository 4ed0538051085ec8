"""Sets of characters, as sorted ranges of code points."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from string import ascii_letters

import regex

_LAST = 0x10FFFF
_LAST_CASED = 0x1E943
_ASCII_CASES = ascii_letters + "\u0130\u0131\u017f\u212a"  # and the other forms of i, s and k


@dataclass(frozen=True)
class Chars:
    ranges: tuple[tuple[int, int], ...] = ()  # inclusive, and neither overlapping nor adjacent

    @staticmethod
    def spanning(ranges: Iterable[tuple[int, int]]) -> "Chars":
        merged: list[tuple[int, int]] = []
        for low, high in sorted(ranges):
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            else:
                merged.append((low, high))
        return Chars(tuple(merged))

    @staticmethod
    def of(listed: str) -> "Chars":
        """The characters in `listed`, where `a-z` is a range."""
        pairs = regex.findall(r"(?s)(.)(?:-(.))?", listed)
        return Chars.spanning((ord(low), ord(high or low)) for low, high in pairs)

    def __contains__(self, char: str) -> bool:
        after = bisect_right(self.ranges, (ord(char), _LAST))
        return after > 0 and ord(char) <= self.ranges[after - 1][1]

    def __or__(self, other: "Chars") -> "Chars":
        return Chars.spanning(self.ranges + other.ranges)

    def __and__(self, other: "Chars") -> "Chars":
        return ~(~self | ~other)

    def __sub__(self, other: "Chars") -> "Chars":
        return ~(~self | other)

    def __invert__(self) -> "Chars":
        """Surrogates are in no complement, as UTF-8 cannot spell them."""
        gaps, after = [], 0
        for low, high in (*Chars.spanning((*self.ranges, _SURROGATES)).ranges, (_LAST + 1, 0)):
            if after < low:
                gaps.append((after, low - 1))
            after = high + 1
        return Chars(tuple(gaps))

    def __str__(self) -> str:
        """A class that Python, Rust and JavaScript all read alike."""
        if not self.ranges:
            return r"[^\s\S]"
        if len(self.ranges) == 1 and self.ranges[0][0] == self.ranges[0][1]:
            return _spell(self.ranges[0][0])
        spans = (_spell(a) if a == b else f"{_spell(a)}-{_spell(b)}" for a, b in self.ranges)
        return f"[{''.join(spans)}]"

    def in_any_case(self) -> "Chars":
        """What Python's `re` matches with this class when it ignores case."""
        is_ascii = not self.ranges or self.ranges[-1][1] <= 0x7F
        cases = re.findall(f"(?i){self}", _ASCII_CASES if is_ascii else cased_characters())
        return self | Chars.spanning((ord(char), ord(char)) for char in cases)


def _spell(code: int) -> str:
    char = chr(code)
    return char if code > 0xFF or (code < 0x80 and char.isalnum()) else rf"\x{code:02x}"


@cache
def cased_characters() -> str:
    return "".join(
        char for char in map(chr, range(_LAST_CASED + 1)) if char.lower() != char.upper()
    )


@lru_cache(maxsize=64)
def unicode_class(spelling: str) -> Chars:
    r"""What a class such as `\p{Han}` holds. Raises `regex.error` for an unknown one."""
    return _matched_by(regex.compile(spelling + "+"))


@cache
def shorthand(letter: str) -> Chars:
    r"""What `\w`, `\s` or `\d` holds for Python's `re`, from which the `regex` module differs."""
    return _matched_by(re.compile(rf"\{letter}+"))


def _matched_by(runs: "re.Pattern[str] | regex.Pattern[str]") -> Chars:
    every = str(array("I", range(_LAST + 1)), "utf-32", "surrogatepass")
    return Chars(tuple((run.start(), run.end() - 1) for run in runs.finditer(every))) & ANY


_SURROGATES = (0xD800, 0xDFFF)
ANY = ~Chars()
ASCII = Chars(((0, 0x7F),))

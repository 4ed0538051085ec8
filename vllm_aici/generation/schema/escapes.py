"""Regexes for the ways in which JSON can spell a character inside a string."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from vllm_aici.generation.regexes.charsets import Chars

#: This stands between the plain spellings and the choice of escapes, and nowhere else.
OR_ESCAPE = r"|\x5c(?:"

_SHORT = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_NEVER_PLAIN = Chars(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
_BASIC = Chars(((0, 0xD7FF), (0xE000, 0xFFFF)))  # one `\u` spells each of these
_ASTRAL = Chars(((0x10000, 0x10FFFF),))  # and a pair of surrogates each of these

Range = tuple[int, int]


@lru_cache(maxsize=1024)
def spell(chars: Chars) -> str:
    """A regex for one of `chars`, as it is written in a JSON string."""
    short = Chars.spanning((ord(letter),) * 2 for char, letter in _SHORT.items() if char in chars)
    escapes = [str(short)] if short.ranges else []
    if basic := (chars & _BASIC).ranges:
        escapes.append(f"u{_hex(basic)}")
    escapes += [rf"u{_hex(highs)}\x5cu{_hex(lows)}" for lows, highs in _pairs(chars & _ASTRAL)]
    if not escapes:
        return str(Chars())
    if (plain := chars - _NEVER_PLAIN).ranges:
        return f"(?:{plain}{OR_ESCAPE}{'|'.join(escapes)}))"
    return rf"(?:\x5c(?:{'|'.join(escapes)}))"


@lru_cache(maxsize=4096)
def spell_char(char: str) -> str:
    return spell(Chars(((ord(char), ord(char)),)))


def _pairs(chars: Chars) -> Iterator[tuple[list[Range], list[Range]]]:
    """Ranges of low surrogates, and the high ones that they may follow."""
    beyond = [(low - 0x10000, high - 0x10000) for low, high in chars.ranges]
    for lows, highs in _split(beyond, 0x400).items():
        runs = Chars.spanning((0xD800 + high, 0xD800 + high) for high in highs)
        yield [(0xDC00 + low, 0xDC00 + high) for low, high in lows], list(runs.ranges)


def _hex(ranges: Iterable[Range], digits: int = 4) -> str:
    """A regex for the numbers in `ranges`, with this many hexadecimal digits in either case."""
    ranges = tuple(ranges)
    if not digits:
        return ""
    if ranges == ((0, 16**digits - 1),):
        return f"[0-9A-Fa-f]{{{digits}}}"
    options = []
    for rests, leads in _split(ranges, 16 ** (digits - 1)).items():
        letters = {ord(letter) for lead in leads for letter in f"{lead:x}{lead:X}"}
        options.append(f"{Chars.spanning((n, n) for n in letters)}{_hex(rests, digits - 1)}")
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _split(ranges: Iterable[Range], unit: int) -> dict[tuple[Range, ...], list[int]]:
    """Divide the numbers by `unit`. For each set of remainders, the quotients that have it."""
    remainders = defaultdict(list)
    for low, high in ranges:
        for quotient in range(low // unit, high // unit + 1):
            base = quotient * unit
            remainders[quotient].append((max(low - base, 0), min(high - base, unit - 1)))
    quotients = defaultdict(list)
    for quotient, rests in remainders.items():
        quotients[tuple(rests)].append(quotient)
    return quotients

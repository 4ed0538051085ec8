"""The grammar for a verbatim quote, and the places in a source where one may begin and end."""

import re

import regex

from vllm_aici.generation.matcher import run_terminal
from vllm_aici.generation.regexes.charsets import shorthand
from vllm_aici.generation.regexes.terminals import literal

# For each unit of quotation, what stands between two units.
_SEPARATORS = {
    "word": r"(\s+)",
    "char": r"",
    "sentence": r"((?<=[.!?])\s+|(?<=[.!?][\"')”’])\s+|(?<=[。！？])\s*|\s*\n\s*|^\s+|\s+$)",
}
# These scripts put no spaces between words, or none before a word's particles.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=Complex_Context}"
_LETTER = rf"[\p{{L}}--[{_UNSPACED}]]"
_WORD = regex.compile(rf"(?V1)(?:{_LETTER}\p{{M}}*)+|\d+(?:[.,]\d+)*|\X")


def grammar(source: str, end: str, split: str) -> str:
    """Lark for one or more consecutive units, and then `end`. Raises `RuntimeError`."""
    if split not in _SEPARATORS:
        raise RuntimeError(f"bad substring split {split!r}: use one of {', '.join(_SEPARATORS)}")
    if not (source if split == "char" else source.strip()):
        raise RuntimeError("bad substring: the source has nothing to quote")
    pieces = [piece for piece in re.split(_SEPARATORS[split], source) if piece]
    edge = "." if split == "char" else ~shorthand("s")
    return (
        "start: QUOTE\n"
        f"QUOTE: (RUN & /(?s:{edge}(.*{edge})?)/) {literal(end)}\n"
        f"RUN: {run_terminal(pieces)}"
    )


def words(source: str) -> list[str]:
    """The source in pieces, for a value that is copied out of it.

    Each is a word, a number or one other character. So "Paris" can be had from "(Paris),", and
    "12.50" from "12.50kg", but neither "Par" nor "12".
    """
    return _WORD.findall(source)

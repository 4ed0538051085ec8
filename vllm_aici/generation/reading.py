"""How a search reads bytes as characters, and finds its way back from a character to its bytes."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

_HEX = "[0-9a-fA-F]"
_HIGH_HALF = rf"\\u[dD][89abAB]{_HEX}{{2}}"
_UNFINISHED = rf"\\(?:u{_HEX}{{0,3}})?"
_ESCAPE = re.compile(
    rf"(?P<unfinished>(?:{_HIGH_HALF}(?:{_UNFINISHED})?|{_UNFINISHED})\Z)"
    rf'|{_HIGH_HALF}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\["\\/bfnrt]'
)
_CHARACTER = re.compile(r"(?s).")
_ESCAPE_OR_CHARACTER = re.compile(rf"(?s){_ESCAPE.pattern}|.")
_ACCENTS = range(0x300, 0x346)
_HANGUL_ENDINGS = range(0x1161, 0x11C3)


class Place(NamedTuple):
    char: int  # an index of the characters
    byte: int  # the offset of the bytes at which they begin


class Reading(NamedTuple):
    """The default is UTF-8 as it stands. An unfinished character or escape is left for later."""

    encoding: str = "utf-8"
    composes: bool = False  # to NFC
    folds: bool = False  # case
    unescapes: bool = False  # as in a JSON string

    def read(self, data: bytes | bytearray) -> "Passage":
        if self.encoding == "utf-8":
            source, _ = codecs.utf_8_decode(data, "surrogateescape", False)
        else:
            source = data.decode(self.encoding)
        return Passage(self, source)

    def normalized(self, chars: str) -> str:
        if self.composes:
            chars = unicodedata.normalize("NFC", chars)
        return unicodedata.normalize("NFC", chars.casefold()) if self.folds else chars


class Passage:
    """`chars` is what a reader sees in `source`.

    A *cluster* is a character with all that combines with it. Only where one begins is there a
    place in the bytes, and only from there does reading again give the same characters.
    """

    def __init__(self, reading: Reading, source: str) -> None:
        self._reading = reading
        self._source = source
        escaped = reading.unescapes and "\\" in source
        self.chars = reading.normalized(_ESCAPE.sub(_unescape, source) if escaped else source)

    def place(self, index: int, round_up: bool = False) -> Place:
        """That of the cluster which holds `chars[index]`, or else of the next."""
        chars = self.chars
        is_plain = len(chars) == len(self._source) and self._source.isascii()
        if is_plain:
            return Place(index, index)
        if chars == self._source and not (self._reading.composes and is_mark(chars[index:][:1])):
            return Place(index, self._size(chars[:index]))
        before = Place(0, 0)
        for place in self._clusters():
            if place.char >= index:
                return place if round_up or place.char == index else before
            before = place
        return before

    def _clusters(self) -> Iterator[Place]:
        normalized = self._reading.normalized
        units = _ESCAPE_OR_CHARACTER if self._reading.unescapes else _CHARACTER
        cluster, index, offset = "", 0, 0
        for unit in units.finditer(self._source):
            if unit.lastgroup == "unfinished":
                break
            char = _unescape(unit) if len(unit[0]) > 1 else unit[0]
            if char.isascii() or not (
                is_mark(char) or len(normalized(cluster + char)) < len(normalized(cluster)) + 1
            ):
                cluster, index = "", index + len(normalized(cluster))
                yield Place(index, offset)
            cluster += char
            offset += self._size(unit[0])
        yield Place(index + len(normalized(cluster)), offset)

    def _size(self, chars: str) -> int:
        return len(chars.encode(self._reading.encoding, "surrogateescape"))


def _unescape(escape: re.Match[str]) -> str:
    return "" if escape["unfinished"] else json.loads(f'"{escape[0]}"')


def is_mark(char: str) -> bool:
    """Whether NFC may move it past its neighbours, or join it to a letter before them."""
    return not char.isascii() and unicodedata.combining(unicodedata.normalize("NFD", char)[0]) > 0


@lru_cache(maxsize=4096)
def compositions(char: str) -> frozenset[str]:
    """The characters that NFC can make of `char` and what follows it, as `é` is made of `e`."""
    codes: Iterator[int] = iter(_ACCENTS)
    if not char.isascii():  # other scripts keep their marks in the block of their letters
        block = ord(char) & ~0xFF
        codes = chain(codes, _HANGUL_ENDINGS, range(block, block + 0x100))
    # A mark may also push another out of the character, as a dot below does the accent of `é`.
    found = frozenset(unicodedata.normalize("NFC", char + chr(code))[0] for code in codes) - {char}
    return found.union(*map(compositions, found))

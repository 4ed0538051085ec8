"""Finding the values of a JSON text while it is being written.

The text comes from a grammar, so it is taken to be the beginning of well-formed JSON.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Path = tuple[str | int, ...]

_GAP = re.compile(rb"[\s,:]*")
_LEXEME = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]|(?P<bare>[-+.\w]+)')


def pointer(path: Iterable[str | int]) -> str:
    """The JSON Pointer of `path`."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class Value(NamedTuple):
    """A finished value, whose JSON is `text[start:end]`. A key has the path of its value."""

    path: Path
    start: int
    end: int
    is_key: bool = False

    @property
    def pointer(self) -> str:
        return pointer(self.path)


@dataclass
class Container:
    """An array or an object that has not closed."""

    path: Path
    start: int
    is_object: bool
    key: str | None = None  # of the value that comes next
    children: list[Value] = field(default_factory=list)

    @property
    def wants_key(self) -> bool:
        return self.is_object and self.key is None


class Scanner:
    def __init__(self) -> None:
        self.open: list[Container] = []  # outermost first
        self.position = 0  # where the next lexeme starts
        self._text = b""

    def scan(self, text: bytes, final: bool = False) -> list[Value]:
        """The values and keys that have closed since the last call. `text` is all of the text.

        A number, `true`, `false` or `null` closes at the byte after it, or when `final` is set.
        """
        seen, self._text = len(self._text), text
        if self.position < seen and text[self.position] == ord('"') and b'"' not in text[seen:]:
            return []  # a long string is not read again for each token
        closed: list[Value] = []
        while True:
            self.position = _GAP.match(text, self.position).end()  # type: ignore[union-attr]
            lexeme = _LEXEME.match(text, self.position)
            if not lexeme or (lexeme["bare"] and lexeme.end() == len(text) and not final):
                return closed
            start, self.position = lexeme.span()
            if lexeme[0] in b"[{":
                self.open.append(Container(self.next_path(), start, lexeme[0] == b"{"))
            elif lexeme[0] in b"]}":
                closed.append(self._close(self.open.pop().start))
            elif self.open and self.open[-1].wants_key:
                self.open[-1].key = json.loads(lexeme[0])
                closed.append(Value(self.next_path(), start, self.position, is_key=True))
            else:
                closed.append(self._close(start))

    def next_path(self) -> Path:
        """The path of the value that is being written, or that comes next."""
        if not self.open:
            return ()
        parent = self.open[-1]
        return (*parent.path, len(parent.children) if parent.key is None else parent.key)

    def rewind(self, length: int) -> None:
        """The text was cut to `length`. What had closed by then is not reported again."""
        kept = self._text[:length]
        self.open, self.position, self._text = [], 0, b""
        self.scan(kept)

    def _close(self, start: int) -> Value:
        value = Value(self.next_path(), start, self.position)
        if self.open:
            self.open[-1].key = None
            self.open[-1].children.append(value)
        return value


def values(text: bytes) -> list[Value]:
    """The values of a whole document, each before the one that holds it."""
    return [value for value in Scanner().scan(text, final=True) if not value.is_key]

"""Finding the values of a JSON text while it is being written.

The text comes from a grammar, so it is taken to be the beginning of well-formed JSON.

What is kept for each lexeme is hidden from the garbage collector. In a worker that has just forked,
a collection copies every page that it visits, and a long reply's would pass the limit of one turn.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import astuple

Path = tuple[str | int, ...]

_GAP = re.compile(rb"[\s,:]*")
_BARE = re.compile(rb"[-+.\w]+")
_QUOTE, _BACKSLASH = b'"\\'


def pointer(path: Iterable[str | int]) -> str:
    """The JSON Pointer of `path`."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class Value(Struct, frozen=True, gc=False):
    """A finished value, whose JSON is `text[start:end]`. A key has the path of its value."""

    path: Path
    start: int
    end: int
    is_key: bool = False
    previous: int | None = None  # for an item or a key, the end of the value before its comma
    holder: int = 0  # where the array or object that holds it starts
    is_bare: bool = False  # it has no closing mark, so it is known to end only at the next byte

    @property
    def pointer(self) -> str:
        return pointer(self.path)

    @property
    def known_at(self) -> int:
        """The length of the shortest text in which it has closed."""
        return self.end + self.is_bare


@dataclass
class Container:
    """An array or an object that has not closed."""

    path: Path
    start: int
    is_object: bool
    previous: int | None  # as for a `Value`
    key: str | None = None  # of the value that comes next
    children: list[Value] = field(default_factory=list)

    @property
    def wants_key(self) -> bool:
        return self.is_object and self.key is None


class _Lexeme(Struct, frozen=True, gc=False):
    """What it takes to undo the reading of one."""

    start: int
    end: int
    value: Value | None = None  # the value or key that it closed; none for an opening bracket
    container: Container | None = None  # the one that it closed


class Scanner:
    """It keeps none of the text. Each call costs time only for what was added or cut."""

    def __init__(self) -> None:
        self.open: list[Container] = []  # outermost first
        self.position = 0  # where the next lexeme starts
        self.seen = 0  # the length of the text so far
        self._read: list[_Lexeme] = []

    @property
    def last_end(self) -> int:
        """Where the latest lexeme ends. Only separators stand between there and `position`."""
        return self._read[-1].end if self._read else 0

    def scan(self, text: bytes | bytearray, final: bool = False) -> list[Value]:
        """The values and keys that have closed since the last call. `text` is all of the text.

        A number, `true`, `false` or `null` closes at the byte after it, or when `final` is set.
        """
        seen, self.seen = self.seen, len(text)
        closed: list[Value] = []
        while True:
            self.position = start = _GAP.match(text, self.position).end()  # type: ignore[union-attr]
            if (end := _end_of(text, start, seen, final)) is None:
                return closed
            lexeme = self._take(text, start, end)
            self._read.append(lexeme)
            self.position = end
            if lexeme.value:
                closed.append(lexeme.value)

    def next_path(self) -> Path:
        """The path of the value that is being written, or that comes next."""
        if not self.open:
            return ()
        parent = self.open[-1]
        return (*parent.path, len(parent.children) if parent.key is None else parent.key)

    def rewind(self, length: int) -> None:
        """The text was cut to `length`. What had closed by then is not reported again."""
        while self._read:
            start, end, value, container = astuple(self._read[-1])
            if (value.known_at if value else end) <= length:
                break
            self._read.pop()
            self.position = start
            if value is None:
                self.open.pop()
            elif value.is_key:
                self.open[-1].key = None
            elif self.open:
                self.open[-1].children.pop()
                self.open[-1].key = key if isinstance(key := value.path[-1], str) else None
            if container:
                self.open.append(container)
        self.position, self.seen = min(self.position, length), min(self.seen, length)

    def _take(self, text: bytes | bytearray, start: int, end: int) -> _Lexeme:
        first, container = text[start], None
        previous = self.last_end if text.find(b",", self.last_end, start) >= 0 else None
        if first in b"[{":
            self.open.append(Container(self.next_path(), start, first in b"{", previous))
            return _Lexeme(start, end)
        if first in b"]}":
            container = self.open.pop()
        holder = self.open[-1].start if self.open else 0
        if container:
            value = Value(container.path, container.start, end, False, container.previous, holder)
        elif self.open and self.open[-1].wants_key:
            self.open[-1].key = json.loads(text[start:end])
            return _Lexeme(start, end, Value(self.next_path(), start, end, True, previous, holder))
        else:
            value = Value(self.next_path(), start, end, False, previous, holder, first != _QUOTE)
        if self.open:
            self.open[-1].key = None
            self.open[-1].children.append(value)
        return _Lexeme(start, end, value, container)


def _end_of(text: bytes | bytearray, start: int, seen: int, final: bool) -> int | None:
    """Where the lexeme at `start` ends, if it has. No string has ended within `text[:seen]`."""
    if start == len(text):
        return None
    if text[start] in b"[]{}":
        return start + 1
    if text[start] != _QUOTE:
        bare = _BARE.match(text, start)
        return bare.end() if bare and (final or bare.end() < len(text)) else None
    end = max(start + 1, seen)
    while end := text.find(b'"', end) + 1:
        backslashes = 0
        while text[end - 2 - backslashes] == _BACKSLASH:
            backslashes += 1
        if backslashes % 2 == 0:
            return end
    return None


def values(text: bytes | bytearray) -> list[Value]:
    """The values of a whole document, each before the one that holds it."""
    return [value for value in Scanner().scan(text, final=True) if not value.is_key]

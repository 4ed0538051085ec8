r"""Parsing a regex: Python's, with what Rust's syntax adds to it, or ECMAScript's.

A pattern means what it does in its language. Flags are applied here, so the tree has none.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import regex

from vllm_aici.generation.regexes.charsets import ANY, ASCII, Chars, shorthand, unicode_class

MAX_DEPTH = 100


@dataclass(frozen=True)
class Sequence:
    parts: tuple["Node", ...] = ()


@dataclass(frozen=True)
class Choice:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None
    is_lazy: bool = False


@dataclass(frozen=True)
class Group:
    body: "Node"
    is_atomic: bool = False  # and otherwise it captures
    name: str = ""


@dataclass(frozen=True)
class Look:
    body: "Node"
    is_behind: bool
    is_negative: bool


@dataclass(frozen=True)
class Boundary:
    is_negative: bool
    is_ascii: bool


@dataclass(frozen=True)
class Reference:
    number: int
    body: "Node"  # of the group
    ignores_case: bool


Node = Chars | Sequence | Choice | Repeat | Group | Look | Boundary | Reference

START = Look(ANY, is_behind=True, is_negative=True)
END = Look(ANY, is_behind=False, is_negative=True)
#: Python's `$`, which also matches before a line break that ends the text.
LAST_LINE_END = Look(Sequence((Repeat(Chars.of("\n"), 0, 1), END)), False, False)

# JavaScript's runtime puts this before the source of a RegExp. No pattern can begin so.
_JAVASCRIPT = re.compile(r"\(\*JS:([a-z]*)\)")

_IN_LINE = ~Chars.of("\n")
_ECMA_IN_LINE = ~Chars.of("\n\r\u2028\u2029")
_ECMA_SPACE = Chars.of("\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff")
_TURKISH_I = Chars.of("\u0130\u0131")
_SHORTHANDS = {"d": Chars.of("0-9"), "w": Chars.of("0-9A-Za-z_"), "s": Chars.of("\t-\r ")}
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_LOOKS = {"?=": (False, False), "?!": (False, True), "?<=": (True, False), "?<!": (True, True)}
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(
    pattern: str, ecma: bool = False, *, ignore_case: bool = False, to_write: bool = True
) -> Node:
    r"""Raises `ValueError` with the cause and its position.

    With `to_write`, `\d` lets only ASCII digits into the text, though it keeps all others out
    where it is negated. So the tree matches no text that the pattern does not.
    """
    flags, nests_classes = {"i"} if ignore_case else set(), not ecma
    if not ecma and (regexp := _JAVASCRIPT.match(pattern)):
        pattern, ecma, nests_classes = pattern[regexp.end() :], True, "v" in regexp[1]
        flags |= {*regexp[1]} & {*"ims"} | ({"f"} if {*regexp[1]} & {*"uv"} else set())
    try:
        return _Parser(pattern, ecma, nests_classes, flags, to_write).whole()
    except ValueError:
        # To Python a `[` within a class is a character, while Rust opens another class.
        return _Parser(pattern, ecma, False, flags, to_write).whole()


def walk(node: Node) -> Iterator[Node]:
    yield node
    match node:
        case Sequence(parts) | Choice(parts):
            for part in parts:
                yield from walk(part)
        case Repeat(body) | Group(body) | Look(body):
            yield from walk(body)


class _Parser:
    """Beside the inline flags there is `f`: ECMAScript folds case across ASCII's edge."""

    def __init__(
        self, pattern: str, ecma: bool, nests_classes: bool, flags: set[str], to_write: bool
    ) -> None:
        self._pattern = pattern
        self._ecma = ecma
        self._nests_classes = nests_classes
        self._at = 0
        self._depth = 0
        self._flags = flags
        self._to_write = to_write
        self._is_negated = False  # whether the members being read are kept out of their class
        self._in_line = _ECMA_IN_LINE if ecma else _IN_LINE
        self._groups: list[Node | None] = []  # None while one is open
        self._names: dict[str, int] = {}

    def whole(self) -> Node:
        node = self._choice()
        if self._peek():
            self._fail("unopened group")
        return node

    def _choice(self) -> Node:
        options = [self._sequence()]
        while self._skip("|"):
            options.append(self._sequence())
        return Choice(tuple(options)) if len(options) > 1 else options[0]

    def _sequence(self) -> Node:
        parts: list[Node] = []
        stacked = 0
        while True:
            if "x" in self._flags:
                self._take(r"(?a:\s|#.*)*")
            if self._peek() in ("", "|", ")"):
                return parts[0] if len(parts) == 1 else Sequence(tuple(parts))
            if bounds := self._quantifier():
                stacked += 1
                if not parts or stacked > 2:
                    self._fail("nothing to repeat")
                is_lazy = self._skip("?")
                is_possessive = not (is_lazy or self._ecma) and self._skip("+")
                if not isinstance(parts[-1], Look):
                    repeat = Repeat(parts[-1], *bounds, is_lazy)
                    parts[-1] = Group(repeat, is_atomic=True) if is_possessive else repeat
                elif bounds[0] == 0:  # validators refuse to repeat an assertion
                    parts[-1] = Sequence()
            elif (atom := self._atom()) is not None:
                parts.append(atom)
                stacked = 0

    def _quantifier(self) -> tuple[int, int | None] | None:
        if self._peek() in QUANTIFIERS:
            return QUANTIFIERS[self._next()]
        if not self._ecma and self._skip("{,}"):
            return 0, None
        if self._peek() != "{" or not (m := self._take(r"\{ *(\d+|(?=, *\d)) *(?:(,) *(\d*) *)?}")):
            return None
        if " " in m[0] and not self._ecma:
            self._fail(
                f"{m[0]} is a count to Rust and text to Python: drop its spaces, or escape it"
            )
        least = int(m[1] or 0)
        most = (int(m[3]) if m[3] else None) if m[2] else least
        if max(least, most or 0) >= 2**32 - 1 or (most is not None and most < least):
            self._fail("invalid repetition count range")
        return least, most

    def _atom(self) -> Node | None:
        match char := self._next():
            case "(":
                return self._group()
            case "[":
                return self._class()
            case "\\":
                return self._escape()
            case ".":
                return ANY if "s" in self._flags else self._in_line
            case "^" | "$" if "m" in self._flags:
                return Look(self._in_line, is_behind=char == "^", is_negative=True)
            case "^":
                return START
            case "$":
                return END if self._ecma else LAST_LINE_END
        return self._cased(self._single(ord(char)))

    def _group(self) -> Node | None:
        if self._take(r"\?#[^)]*\)"):
            return None
        if named := self._take(r"\?P=(\w+)\)"):
            return self._reference(self._names.get(named[1], 0))
        outer = self._flags
        if flags := self._take(r"\?([aimsuxRU]*)(?:-([imsuxRU]+))?([:)])"):
            kept = outer - {*"au"} if {*flags[1]} & {*"au"} else outer
            self._flags = (kept | {*flags[1]}) - {*(flags[2] or "")}
            self._flags |= {"a"} if "u" in (flags[2] or "") else set()
            return self._body(outer) if flags[3] == ":" else None
        if look := self._take(r"\?<?[=!]"):
            to_write, self._to_write = self._to_write, False  # it only reads the text
            body, self._to_write = self._body(outer), to_write
            return Look(body, *_LOOKS[look[0]])
        if self._skip("?>"):
            return Group(self._body(outer), is_atomic=True)
        self._groups.append(None)
        number = len(self._groups)
        if named := self._take(r"\?P?<([^>]+)>"):
            self._names[named[1]] = number
        elif self._peek() == "?":
            self._fail("unsupported kind of group")
        body = self._groups[number - 1] = self._body(outer)
        return Group(body, name=named[1] if named and named[1].isidentifier() else "")

    def _body(self, outer_flags: set[str]) -> Node:
        self._descend()
        body = self._choice()
        if not self._skip(")"):
            self._fail("unclosed group")
        self._depth -= 1
        self._flags = outer_flags
        return body

    def _escape(self) -> Node:
        if number := self._take(r"(?![0-7]{3})[1-9]\d?"):
            return self._reference(int(number[0]))
        if named := self._take(r"k<(\w+)>"):
            return self._reference(self._names.get(named[1], 0))
        if edge := self._take(r"[AZzbB]"):
            anchor = {"A": START, "Z": END, "z": END}.get(edge[0])
            return anchor or Boundary(edge[0] == "B", self._is_ascii())
        escaped = self._escaped()
        return escaped if isinstance(escaped, Chars) else self._cased(self._single(escaped))

    def _reference(self, number: int) -> Node:
        if not 0 < number <= len(self._groups) or (body := self._groups[number - 1]) is None:
            self._fail("a back-reference to a group that has not closed")
        return Reference(number, body, "i" in self._flags)

    def _escaped(self) -> Chars | int:
        """What follows a backslash, in a class or outside one."""
        if pair := self._take(r"(?i)u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        digit = "[0-9A-Fa-f]"
        if code := self._take(rf"x{digit}{{2}}|u{digit}{{4}}|U{digit}{{8}}|[xuU]\{{{digit}+}}"):
            if (value := int(code[0][1:].strip("{}"), 16)) > 0x10FFFF:
                self._fail("no such character")
            return value
        if octal := self._take(r"[0-7]{1,3}"):
            return int(octal[0], 8)
        if control := self._take(r"c([A-Za-z])"):
            return ord(control[1]) % 32
        try:
            if name := self._take(r"N\{([^}]*)}"):
                return ord(unicodedata.lookup(name[1]))
            if name := self._take(r"[pP](\{[^}]*}|[A-Za-z])"):
                return unicode_class("\\" + name[0])
        except (KeyError, TypeError, regex.error):
            self._fail("unknown Unicode name or property")
        if not (char := self._next()):
            self._fail("the pattern ends in a lone backslash")
        if char in "dswDSW":
            return ~self._shorthand(char) if char.isupper() else self._shorthand(char)
        if char.isascii() and char.isalnum() and char not in _CONTROLS and not self._ecma:
            self._fail(f"unknown escape \\{char}")
        return ord(_CONTROLS.get(char, char))

    def _shorthand(self, letter: str) -> Chars:
        kind = letter.lower()
        if self._is_ascii():
            return _ECMA_SPACE if self._ecma and kind == "s" else _SHORTHANDS[kind]
        writes_digits = self._to_write and kind == "d" and letter.isupper() == self._is_negated
        return _SHORTHANDS[kind] if writes_digits and "u" not in self._flags else shorthand(kind)

    def _is_ascii(self) -> bool:
        return "a" in self._flags or (self._ecma and "u" not in self._flags)

    def _class(self) -> Chars:
        self._descend()
        outer, is_negated = self._is_negated, self._skip("^")
        self._is_negated ^= is_negated
        chars = self._members(is_first=True)
        while self._nests_classes and (operator := self._take("&&|--|~~")):
            self._is_negated = outer ^ is_negated ^ (operator[0] == "--")
            other = self._members(is_first=False)
            if operator[0] == "~~":
                chars = (chars - other) | (other - chars)
            else:
                chars = chars & other if operator[0] == "&&" else chars - other
        self._next()
        self._depth -= 1
        self._is_negated = outer
        return ~chars if is_negated else chars & ANY

    def _members(self, is_first: bool) -> Chars:
        ranges: list[tuple[int, int]] = []
        sets = Chars()
        while self._peek() != "]" or (is_first and not self._ecma):
            if self._nests_classes and not is_first and self._sees(r"(&&|--|~~)(?!])"):
                break
            is_first = False
            low = high = self._member()
            if isinstance(low, Chars):
                sets |= low
                continue
            if self._take(r"-(?!]|\\[dswDSWpP]" + ("|-(?!]))" if self._nests_classes else ")")):
                high = self._member()
            if isinstance(high, Chars) or high < low:
                self._fail("invalid character class range")
            ranges.append((low, high))
        return self._cased(Chars.spanning(ranges)) | sets

    def _member(self) -> Chars | int:
        if posix := self._take(r"\[:(\^?)([a-z]+):]"):
            try:
                name = regex.compile(f"(?a)[[:{posix[2]}:]]")
            except regex.error:
                self._fail("unknown POSIX class")
            chars = self._cased(Chars.spanning((c, c) for c in range(128) if name.match(chr(c))))
            return ~chars if posix[1] else chars
        if not (char := self._next()):
            self._fail("unclosed character class")
        if char == "[" and self._nests_classes:
            return self._class()
        return self._escaped() if char == "\\" else ord(char)

    def _single(self, code: int) -> Chars:
        return Chars() if 0xD800 <= code <= 0xDFFF else Chars(((code, code),))

    def _cased(self, chars: Chars) -> Chars:
        if "i" not in self._flags:
            return chars
        if "a" in self._flags:
            return chars | (chars & ASCII).in_any_case() & ASCII
        if not self._ecma:
            return chars.in_any_case()
        apart = _TURKISH_I if "f" in self._flags else ASCII
        return (chars & apart).in_any_case() & apart | (chars - apart).in_any_case() - apart

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self._fail(f"it is nested deeper than the limit of {MAX_DEPTH}")

    def _peek(self) -> str:
        return self._pattern[self._at : self._at + 1]

    def _next(self) -> str:
        char = self._peek()
        self._at += len(char)
        return char

    def _skip(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _sees(self, expected: str) -> re.Match[str] | None:
        return re.compile(expected).match(self._pattern, self._at)

    def _take(self, expected: str) -> re.Match[str] | None:
        if found := self._sees(expected):
            self._at = found.end()
        return found

    def _fail(self, cause: str) -> NoReturn:
        raise ValueError(f"{cause}, at position {self._at}")

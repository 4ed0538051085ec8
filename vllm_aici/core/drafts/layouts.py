"""The layout of JSON replies: their brackets, keys and whitespace, and none of their values.

A *skeleton* is a JSON text with each value, and each key that the schema does not name, replaced by
one `VALUE` byte. Replies under one schema have nearly the same skeleton, so the last few predict
the next. They are kept for each `cache_salt` apart.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import astuple

from vllm_aici.core.drafts.sources import Allowance, Record, longest_match
from vllm_aici.protocol import Value

VALUE, _START = b"\0", b"\1"
_MAX_LAYOUTS = 256
_MAX_SKELETONS = 4  # of one layout, besides those of its examples
_MAX_SKELETON_BYTES = 2048
_MAX_KEY_BYTES = 128
_TAIL_BYTES = 96
# Reading a byte of an example takes about as long as searching this many.
_READING_COST = 512

_OPENER = re.compile(rb"[{\[]")
_CONTENT = re.compile(rb'(?:[^"\\]+|\\.)*+', re.DOTALL)
_ITEM = re.compile(rb'(?P<layout>[\s,:]+|[{}\[\]])|(?P<quote>")|[^\s,:{}\[\]"]+')
_STRING_VALUE = re.compile(rb'"[^"]*"(\s*:)?')


class Place(Value, frozen=True):
    """How far a text has been read into its skeleton."""

    offset: int  # in the text
    depth: int = 0
    value_start: int | None = None  # of the string or the number that the text ends in
    in_string: bool = False


def read(text: bytearray, place: Place, skeleton: bytearray, keys: frozenset[bytes]) -> Place:
    """Extend `skeleton` by what `text` has after `place`. Stop early where a document ends."""
    offset, depth, value_start, in_string = astuple(place)
    if not depth:
        if not (opener := _OPENER.search(text, offset)):
            return Place(len(text))
        offset = opener.start()
        skeleton += _START
    while offset < len(text):
        if in_string:
            offset = _end_of_content(text, offset)
            if text[offset : offset + 1] != b'"':
                break
            skeleton += b'"'
            offset, value_start, in_string = offset + 1, None, False
            continue
        item = _ITEM.match(text, offset)
        assert item is not None
        if item["layout"]:
            skeleton += item[0]
            depth += (item[0] in (b"{", b"[")) - (item[0] in (b"}", b"]"))
            offset, value_start = item.end(), None
            if not depth:
                break
        elif not item["quote"]:
            if value_start is None:
                skeleton += VALUE
                value_start = offset
            offset = item.end()
        elif (key := _key_at(text, offset, skeleton, keys)) is None:
            skeleton += b'"' + VALUE
            offset, value_start, in_string = offset + 1, offset + 1, True
        elif key:
            skeleton += key
            offset += len(key)
        else:
            break
    return Place(offset, depth, value_start, in_string)


def _end_of_content(text: bytearray, offset: int) -> int:
    content = _CONTENT.match(text, offset)
    assert content is not None
    return content.end()


def _key_at(
    text: bytearray, offset: int, skeleton: bytearray, keys: frozenset[bytes]
) -> bytes | None:
    """The quoted key at `offset`. Empty if it may yet become one; `None` if it is a value."""
    if not skeleton[-_MAX_KEY_BYTES:].rstrip().endswith((b"{", b",")):
        return None
    begun = bytes(text[offset : offset + _MAX_KEY_BYTES])
    if (end := begun.find(b'"', 1)) > 0:
        return begun[: end + 1] if begun[: end + 1] in keys else None
    return b"" if any(key.startswith(begun) for key in keys) else None


class Layout:
    """What is known of the replies under one schema."""

    def __init__(self, examples: bytes) -> None:
        """`examples` is a JSON array. It comes from a controller, and a bad one is of no use."""
        try:
            values = list(json.loads(examples))
            quoted = (json.dumps(key, ensure_ascii=False).encode() for key in _keys_of(values))
            self.keys = frozenset(key for key in quoted if len(key) < _MAX_KEY_BYTES)
            self._examples = b"".join(
                self._skeleton_of(json.dumps(value, indent=indent, ensure_ascii=False))
                for indent in (None, 2, 4)
                for value in values
                if not isinstance(value, str)
            )
            strings = (json.dumps(s, ensure_ascii=False) for s in values if isinstance(s, str))
            self._constants = "".join(f"\0{text[1:-1]}" for text in strings).encode()
        except (ValueError, TypeError, RecursionError):
            self.keys, self._examples, self._constants = frozenset(), b"", b""
        self._recent: list[bytes] = []
        self._known = self._examples
        # For guesses of layout, of a value that is copied, and of one of the schema's strings.
        self.record, self.copies, self.choices = Record(), Record(), Record()
        # For the guesses that a text begins with its JSON, and that a value ends at some place.
        self.starts, self.ends = Record(), Record()

    def learn(self, skeleton: bytearray) -> None:
        """Remember the last document of `skeleton`, which is whole."""
        document = skeleton[skeleton.rfind(_START) :][:_MAX_SKELETON_BYTES]
        # A string that reads like a key, and has no colon after it, was a value.
        own = _STRING_VALUE.sub(lambda s: s[0] if s[1] else b'"' + VALUE + b'"', bytes(document))
        self._recent = [own, *(other for other in self._recent if other != own)][:_MAX_SKELETONS]
        self._known = b"".join([*self._recent, self._examples])

    def after(self, skeleton: bytearray, begun: bytes) -> tuple[bytes, int]:
        """The layout that will probably follow, up to the next value, and its match's length.

        The skeleton goes on with `begun`. Its own earlier parts count too, as in an array.
        """
        tail = bytes(skeleton[-_TAIL_BYTES:] or _START) + begun
        tail = tail[max(0, tail.rfind(_START)) :]
        known = self._known + skeleton[-_MAX_SKELETON_BYTES:-1]
        # Most replies repeat a known layout exactly, which one search finds.
        match = longest_match(known, tail, 0, len(known) - 1, len(tail))
        if not (match := match or longest_match(known, tail, 0, len(known) - 1, len(begun) or 1)):
            return b"", 0
        following = known[match.end : match.end + _MAX_SKELETON_BYTES]
        return following.partition(VALUE)[0].partition(_START)[0], match.length

    def rest_of_constant(self, begun: bytearray) -> bytes | None:
        """Of the first of the schema's strings that begins so."""
        _, found, rest = self._constants.partition(VALUE + begun)
        return rest.partition(VALUE)[0] if found else None

    def _skeleton_of(self, document: str) -> bytearray:
        read(bytearray(document.encode()), Place(0), skeleton := bytearray(), self.keys)
        return skeleton[:_MAX_SKELETON_BYTES]


def _keys_of(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from _keys_of(part)


class Layouts:
    """Those of one engine. The least recently used makes room."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[str | None, bytes], Layout] = {}

    def get(self, cache_salt: str | None, examples: bytes, allowance: Allowance) -> Layout | None:
        layout = self._layouts.pop((cache_salt, examples), None)
        if layout is None:
            if not allowance.spend(len(examples) * _READING_COST):
                return None
            layout = Layout(examples)
        self._layouts[cache_salt, examples] = layout
        if len(self._layouts) > _MAX_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return layout

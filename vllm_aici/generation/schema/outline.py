"""Outlines of unfinished JSON.

Replies under one schema differ in their values, and hardly in their outlines. So the mask inside a
string, or after one, is computed for the first reply, and serves the rest.
"""

import codecs
import re
import sys
from collections.abc import Hashable
from functools import cache

from vllm_aici.generation.outlines import Outline, Stretch, fragments
from vllm_aici.generation.schema import decoys
from vllm_aici.generation.schema.scanner import Container, Scanner
from vllm_aici.generation.schema.shapes import Parts, Shape
from vllm_aici.vocabulary import Vocabulary

_MAX_SPELLED = 48  # bytes of an unfinished key or value. Longer ones seldom come again
_MAX_KEYS = 64  # that are listed in one object's outline
_CHARACTER_ESCAPE = re.compile(rb"\\(?:[^u]|u[dD][89abAB]..\\u....|u(?![dD][89abAB])....)")


class JsonOutliner:
    def __init__(self, vocabulary: Vocabulary, root: Shape) -> None:
        self._vocabulary = vocabulary
        self._root = root
        self._scanner = Scanner()
        # Offsets in the latest string, each with the number of characters before it.
        self._counts: list[tuple[int, int]] = []

    def __call__(self, text: bytes) -> Outline | None:
        """`None` where an earlier value may have a say."""
        scanner = self._scanner
        if text.find(decoys.END, scanner.seen) >= 0:  # only a look ahead gets so far
            return None
        scanner.scan(text)
        shape: Shape | None = self._root
        places: list[Hashable] = []
        leads = True
        for container in scanner.open:
            if shape is None or (parts := shape.parts(container.is_object)) is None:
                return None
            if (place := self._place(container, parts)) is None:
                return None
            places.append(place)
            leads &= parts.most is None
            step = container.key if container.is_object else len(container.children)
            shape = None if step is None else shape.child(step)
        start, gap = scanner.position, bytes(text[scanner.last_end : scanner.position])
        value = self._string(text, start, shape) if shape and text.startswith(b'"', start) else None
        if value is None and len(text) - start > _MAX_SPELLED:
            return None
        own = value or Outline(bytes(text[start:]))
        # What stood before a value or a key has no say once that has begun.
        gap = b"" if start < len(text) else gap
        key = (*places, bool(scanner.last_end), gap, own.key)
        return Outline(key, own.stretch, leads and own.leads)

    def rewind(self, length: int) -> None:
        self._scanner.rewind(length)
        while self._counts and self._counts[-1][0] > length:
            self._counts.pop()

    def _place(self, container: Container, parts: Parts) -> Hashable | None:
        """All that the grammar knows of what `container` holds so far."""
        count = len(container.children)
        is_far = parts.most is None or parts.most - count > self._vocabulary.index.longest
        if parts.settled is not None and is_far:
            count = min(count, parts.settled + len(parts.required))
        if not container.is_object:
            return count if len(parts.others) == 1 else None
        if parts.named and len(container.children) > _MAX_KEYS:
            return None
        written = (child.path[-1] for child in container.children) if parts.named else ()
        is_free = container.key is not None and container.key not in parts.named
        key = True if is_free and len(parts.others) == 1 else container.key
        return count, key, *filter(parts.named.__contains__, written)

    def _string(self, text: bytes, start: int, shape: Shape) -> Outline | None:
        """The characters of a string so far, if nothing else about them matters."""
        if shape.constants or len(shape.lengths) != 1 or shape.lengths[0] is None:
            return None
        least, most = shape.lengths[0]
        length, unfinished = self._count(text, start)
        bound = least if length < least else sys.maxsize if most is None else most
        # The mask changes once a token could reach the bound.
        tokens = (bound - length - 1) // self._vocabulary.index.longest
        if tokens <= 0:
            return Outline((length, unfinished))
        stretch = None if unfinished else Stretch(tokens, enders(self._vocabulary))
        return Outline((None, min(least, length), unfinished), stretch, most is None)

    def _count(self, text: bytes, start: int) -> tuple[int, bytes]:
        """The whole characters of the string at `start`, and the bytes that begin the next one."""
        if not self._counts or self._counts[0][0] != start + 1:
            self._counts = [(start + 1, 0)]
        offset, length = self._counts[-1]
        rest = _CHARACTER_ESCAPE.sub(b"_", bytes(text[offset:]))
        chars, size = codecs.utf_8_decode(rest.partition(b"\\")[0])
        self._counts.append((len(text) - (len(rest) - size), length + len(chars)))
        return length + len(chars), rest[size:]


@cache
def enders(vocabulary: Vocabulary) -> bytes:
    """The tokens that do more than add whole characters to a string."""
    containing = vocabulary.index.containing
    return vocabulary.mask_from(containing(b'"') | containing(b"\\") | fragments(vocabulary))

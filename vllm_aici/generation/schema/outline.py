"""Outlines of unfinished JSON.

Replies under one schema differ in their values, and hardly in their outlines. So the mask inside a
string, or after one, is computed for the first reply, and serves the rest.
"""

import sys
from collections.abc import Hashable
from functools import cache

import msgspec

from vllm_aici.generation.outlines import Outline, Stretch, fragments
from vllm_aici.generation.schema.scanner import Scanner
from vllm_aici.generation.schema.shapes import Shape
from vllm_aici.vocabulary import Vocabulary

_MAX_SPELLED = 16  # bytes of an unfinished value. Longer ones seldom come again
_SEPARATORS = b" \t\r\n,:"
_decode = msgspec.json.Decoder(str).decode


class JsonOutliner:
    def __init__(self, vocabulary: Vocabulary, root: Shape) -> None:
        self._vocabulary = vocabulary
        self._root = root
        self._scanner = Scanner()

    def __call__(self, text: bytes) -> Outline | None:
        """`None` where an earlier value may have a say."""
        scanner = self._scanner
        scanner.scan(text)
        shape: Shape | None = self._root
        places: list[Hashable] = []
        for container in scanner.open:
            if shape is None or (parts := shape.parts(container.is_object)) is None:
                return None
            if container.is_object:
                places.append((container.key, *[child.path[-1] for child in container.children]))
                shape = None if container.key is None else parts.named.get(container.key)
            elif len(parts.others) == 1:
                places.append(index := len(container.children))
                shape = shape.child(index)
            else:
                return None
        before, begun = text[: scanner.position], text[scanner.position :]
        closed = before.rstrip(_SEPARATORS)
        value = self._string(begun, shape) if shape and begun[:1] == b'"' else None
        if value is None and len(begun) > _MAX_SPELLED:
            return None
        own, stretch = value or Outline(begun)
        return Outline((*places, bool(closed), before[len(closed) :], own), stretch)

    def _string(self, begun: bytes, shape: Shape) -> Outline | None:
        """The characters of a string so far, if nothing else about them matters."""
        if len(shape.lengths) != 1 or shape.lengths[0] is None:
            return None
        least, most = shape.lengths[0]
        try:
            length = len(_decode(begun + b'"'))
        except ValueError:  # it ends inside a character or an escape
            return None
        bound = least if length < least else sys.maxsize if most is None else most
        # The mask changes once a token could reach the bound.
        tokens = (bound - length - 1) // self._vocabulary.index.longest
        if tokens <= 0:
            return Outline(length)
        return Outline(min(least, length), Stretch(tokens, enders(self._vocabulary)))


@cache
def enders(vocabulary: Vocabulary) -> bytes:
    """The tokens that do more than add whole characters to a string."""
    containing = vocabulary.index.containing
    return vocabulary.mask_from(containing(b'"') | containing(b"\\") | fragments(vocabulary))

"""The outline of unfinished JSON: all that decides what its grammar allows next.

Replies under one schema differ in their values, and hardly in their outlines. So the mask inside a
string, or after one, is computed for the first reply, and serves the rest.
"""

from collections.abc import Hashable

import msgspec

from vllm_aici.generation.schema.compiler import Shape
from vllm_aici.generation.schema.scanner import Scanner

_MAX_SPELLED = 16  # bytes of an unfinished value. Longer ones seldom come again
_SEPARATORS = b" \t\r\n,:"
_decode = msgspec.json.Decoder(str).decode


class Outline:
    def __init__(self, root: Shape, longest_token: int) -> None:
        self._root = root
        self._longest_token = longest_token
        self._scanner = Scanner()

    def __call__(self, text: bytes) -> Hashable | None:
        """`text` goes on from the last one. `None` where an earlier value may have a say."""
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
                shape = parts.named.get(index, parts.others[0])
            else:
                return None
        before, begun = text[: scanner.position], text[scanner.position :]
        closed = before.rstrip(_SEPARATORS)
        value = self._length_of(begun, shape) if shape and begun.startswith(b'"') else None
        if value is None and len(begun) > _MAX_SPELLED:
            return None
        return *places, bool(closed), before[len(closed) :], begun if value is None else value

    def _length_of(self, begun: bytes, shape: Shape) -> int | None:
        """The characters of a string so far, if nothing else about them matters."""
        if len(shape.lengths) != 1 or shape.lengths[0] is None:
            return None
        least, most = shape.lengths[0]
        try:
            length = len(_decode(begun + b'"'))
        except ValueError:  # it ends inside a character or an escape
            return None
        has_room = most is None or most - length > self._longest_token
        return min(length, least) if has_room else length

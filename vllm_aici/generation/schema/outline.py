"""The outline of unfinished JSON: all that decides what its grammar allows next.

Replies under one schema differ in their values, and hardly in their outlines. So the mask inside a
string, or after one, is computed for the first reply, and serves the rest.
"""

import sys
from collections.abc import Hashable
from functools import cache

import msgspec

from vllm_aici.generation.schema.scanner import Scanner
from vllm_aici.generation.schema.shapes import Shape
from vllm_aici.vocabulary import Vocabulary

_MAX_SPELLED = 16  # bytes of an unfinished value. Longer ones seldom come again
# A lease costs a step where it ends, which a short string would not make up for.
_LONG_STRING = 32
_SEPARATORS = b" \t\r\n,:"
_decode = msgspec.json.Decoder(str).decode


class Outline:
    def __init__(self, root: Shape, longest_token: int) -> None:
        self._root = root
        self._longest_token = longest_token
        self._scanner = Scanner()
        self._lasting = 0, 0  # the length of the latest text, and `lasts` for it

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
                shape = shape.child(index)
            else:
                return None
        before, begun = text[: scanner.position], text[scanner.position :]
        closed = before.rstrip(_SEPARATORS)
        value = self._length_of(text, begun, shape) if shape and begun[:1] == b'"' else None
        if value is None and len(begun) > _MAX_SPELLED:
            return None
        return *places, bool(closed), before[len(closed) :], begun if value is None else value

    def lasts(self, length: int) -> int:
        """For how many tokens, other than `enders`, the mask after `length` bytes will stay."""
        return self._lasting[1] if self._lasting[0] == length else 0

    def _length_of(self, text: bytes, begun: bytes, shape: Shape) -> int | None:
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
        tokens = (bound - length - 1) // self._longest_token
        self._lasting = len(text), max(0, tokens) if length >= _LONG_STRING else 0
        return least if length >= least and tokens > 0 else length


@cache
def enders(vocabulary: Vocabulary) -> bytes:
    """The tokens that do more than add whole characters to a string."""
    return vocabulary.mask_of(
        token
        for token, text in enumerate(vocabulary.tokens)
        if b'"' in text or b"\\" in text or text.decode(errors="ignore").encode() != text
    )

"""The vocabulary as the blob that `aici_host_token_trie` returns; the manual has the layout."""

import struct
from collections.abc import Sequence

_MAGIC = 0x558B6FD3
_HEADER = struct.Struct("<7I")
_NO_TOKEN = 0xFFFFFF
_MAX_DEPTH = 0xFF  # a node has 8 bits for its pops
_MAX_LENGTH = 0x3FF  # a token has 10 bits for its length


def trie_blob(tokens: Sequence[bytes], eos: int) -> bytes:
    nodes = _words(_nodes(tokens))
    spans = []
    data = bytearray()
    for text in tokens:
        text = text[:_MAX_LENGTH]
        spans.append(len(data) << 10 | len(text))
        data += text
    sizes = len(nodes), 4 * len(spans), len(data)
    header = _HEADER.pack(_MAGIC, _HEADER.size, *sizes, len(tokens), eos)
    return b"".join((header, nodes, _words(spans), data))


def _nodes(tokens: Sequence[bytes]) -> list[int]:
    """Two words a node. Sorted texts visit the nodes in preorder, so no tree is ever built."""
    ids = {text: token for token, text in enumerate(tokens) if 0 < len(text) <= _MAX_DEPTH}
    words = [_NO_TOKEN << 8 | 0xFF, 0]
    path: list[int] = []  # where each node of `prefix` starts in `words`
    prefix = b""
    for text in [*sorted(ids), b""]:  # the empty text closes the last path
        while not text.startswith(prefix):
            prefix = prefix[:-1]
        shared = len(prefix)
        while pops := len(path) - shared:
            node = path.pop()
            words[node + 1] = (len(words) - node) // 2 << 8 | pops
        for byte in text[shared:]:
            path.append(len(words))
            words += (_NO_TOKEN << 8 | byte, 0)
        if text:
            words[-2] = ids[text] << 8 | text[-1]
        prefix = text
    words[1] = len(words) // 2 << 8
    return words


def _words(values: list[int]) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)

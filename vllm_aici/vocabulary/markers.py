"""Markers: the tokens that give a conversation its structure, and that users' text must not forge.

They are the special tokens, and the added ones in brackets, such as `</tool_response>`.
"""

import re
from bisect import bisect_right
from collections.abc import Container, Iterable
from itertools import groupby
from typing import NamedTuple

from vllm_aici.vocabulary.spec import TokenizerSpec

_BRACKETED = re.compile(r"(?s)<.+>|\[.+]")
# Some tokenizers have added tokens for these, which are ordinary text all the same.
_HTML = re.compile(
    "</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span"
    "|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class Part(NamedTuple):
    text: str
    is_users: bool


class Markers:
    def __init__(self, spec: TokenizerSpec) -> None:
        ids = dict(spec.special_tokens)
        for token in spec.added_ids:
            name = spec.tokens[token].decode(errors="replace")
            if _BRACKETED.search(name) and not _HTML.fullmatch(name):
                ids[name] = token
        self.ids = frozenset(ids.values())
        self._names = sorted(filter(None, ids))
        self._longest = max(map(len, self._names), default=0)
        self.pattern = re.compile("|".join(map(re.escape, reversed(self._names))) or "(?!)")

    def starts(self, text: str, kept: Container[str] = ()) -> list[int]:
        """Where markers but the `kept` begin in `text`, or would if more text were joined to it."""
        found = {match.start() for match in self.pattern.finditer(text) if match[0] not in kept}
        text = text.rstrip()
        for start in range(max(0, len(text) - self._longest), len(text)):
            after = bisect_right(self._names, text[start:])
            if after < len(self._names) and self._names[after].startswith(text[start:]):
                found.add(start)
        return sorted(found)

    def split(self, parts: Iterable[Part]) -> list[str]:
        """The whole text, cut at the markers outside users' parts, which get the odd places."""
        pieces: list[list[str]] = [[]]
        for is_users, run in groupby(parts, key=lambda part: part.is_users):
            text, start = "".join(part.text for part in run), 0
            for match in () if is_users else self.pattern.finditer(text):
                pieces[-1].append(text[start : match.start()])
                pieces += [[match[0]], []]
                start = match.end()
            pieces[-1].append(text[start:])
        return list(map("".join, pieces))

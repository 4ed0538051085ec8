"""Keeping the rare spellings of JSON for the model that means them.

Our masks allow two things that stock vLLM's do not: a backslash under `enum`, `pattern` or in a
key, and a comma after an object's last key, for an optional one that was skipped. A model may take
either for another purpose, such as `\n` or a key of its own. A mask alone would then force on it a
letter or a field that it never wanted.

So the grammar lets it go on into a *decoy*: any escape, or any key. A decoy ends in a byte that no
JSON has. When that byte comes, the check takes back the backslash or the comma, and the model makes
the choice that it would have made had they been masked.
"""

import re

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.compiled import Allowed
from vllm_aici.generation.schema import strings
from vllm_aici.generation.schema.escapes import OR_ESCAPE
from vllm_aici.vocabulary import Vocabulary

END = b"\x01"
END_TERMINAL = r"/\x01/"
KEY_TERMINAL = r"/\x22[^\x00-\x1f\x22\x2c\x5c]{0,40}\x22/"
_ANY_ESCAPE = r"(?:[!-t]|u[0-9A-Fa-f]{4})\x01"

_OPENER = re.compile(rb"[,\\\x01]")
_BEGUN_KEY = re.compile(rb',\s*(?:"[^"\\]*"?)?')
_ENDED_ESCAPE = re.compile(rb"\\(?:u[0-9A-Fa-f]{4}|[!-t])\Z")
_LONGEST_KEY = 400  # bytes, with the comma and the whitespace before it
_LONGEST_ESCAPE = 6
_LENGTH = re.compile(re.escape(strings.of_length(0, None)).replace(r"\{0,\}", r"\{\d+,\d*\}"))


def are_possible(vocabulary: Vocabulary) -> bool:
    return bool(vocabulary.index.prefixes_of(END))


def due_end(vocabulary: Vocabulary, allowed: Allowed) -> list[int]:
    """The token of `END`, if nothing else can follow. The model is not asked for it."""
    ends = vocabulary.index.starting_with(END)
    if allowed.bits & ends != allowed.bits:
        return []
    exact = allowed.bits & vocabulary.index.prefixes_of(END)
    return [exact.bit_length() - 1] if exact else []


def in_string(terminal: str) -> str:
    """`terminal`, where a decoy may stand for any character that has a plain spelling.

    So there is always a way on once the backslash is taken back.
    In an intersection, a text might be able to go on by decoys alone. A bound on the length cannot
    lead there, since a decoy counts as the character that it stands for.
    """
    limits = _LENGTH.sub("", terminal).removesuffix(" & ()")
    if not limits or "&" in limits or "~" in limits:
        return terminal
    return terminal.replace(OR_ESCAPE, f"{OR_ESCAPE}{_ANY_ESCAPE}|")


class DecoyCheck:
    """A `Check`. It must come before any other that reads the text as JSON."""

    def __init__(self) -> None:
        self.pending_from = 0
        self._length = 0
        self._is_clear = True  # no decoy can have begun in the text so far

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        if self._is_clear and not _OPENER.search(text, self._length):
            self.pending_from = self._length = len(text)
            return None
        self._is_clear = False
        end, self._length = text.find(END, self._length), len(text)
        if end >= 0:
            escape = _ENDED_ESCAPE.search(text, max(0, end - _LONGEST_ESCAPE), end)
            if (start := escape.start() if escape else _begun_key(text, end)) < end:
                return Fault(start, start + 1, "the schema")
        backslash = text.find(b"\\", max(0, len(text) - _LONGEST_ESCAPE))
        self.pending_from = _begun_key(text, len(text) if backslash < 0 else backslash)
        self._is_clear = self.pending_from == len(text)
        return None

    def rewind(self, length: int) -> None:
        self.pending_from = min(self.pending_from, length)
        self._length, self._is_clear = min(self._length, length), False


def _begun_key(text: bytes | bytearray, end: int) -> int:
    """The offset of the comma, if `text[:end]` may end in a decoy key; otherwise `end`."""
    comma = text.rfind(b",", max(0, end - _LONGEST_KEY), end)
    return comma if comma >= 0 and _BEGUN_KEY.fullmatch(text, comma, end) else end

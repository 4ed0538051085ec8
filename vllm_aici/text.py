"""Text and JSON as users save them."""

import json
from typing import Any


class RepeatedKey(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key[:80]!r} is given twice")
        self.key = key


def decode_text(data: bytes | str, name: str = "the text") -> str:
    """Read UTF-8, with or without a byte-order mark, or raise `ValueError`.

    This takes a string too, because a client that reads a file into one often leaves the mark in.
    """
    try:
        return (data.encode() if isinstance(data, str) else data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name} is not valid UTF-8 at line {line}; save it as UTF-8") from None


def check_keys(text: str) -> None:
    """Raise `RepeatedKey` if an object in this JSON has a key twice. Parsers keep the last one.

    Text that is not JSON passes, so that whoever parses it can say what is wrong.
    """
    try:
        json.loads(text, object_pairs_hook=_check_pairs, parse_int=str)
    except (json.JSONDecodeError, RecursionError):
        return


def _check_pairs(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise RepeatedKey(key)
        seen.add(key)

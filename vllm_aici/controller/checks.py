"""Argument checks. They run in the controller, so that the traceback shows the caller's line."""

import json
from collections.abc import Sequence

from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.controller.link import Link
from vllm_aici.protocol import allows

MAX_ITEMS = 1024  # the protocol's limit on splices, variable names and the like in one message


def check_count(name: str, value: object, least: int = 0, most: int = (1 << 31) - 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return value


def check_number(name: str, value: object, least: float, most: float) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return float(value)


def check_list(name: str, value: object) -> None:
    """A lone string is the usual mistake, and would pass for a list of its characters."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")


def check_tokens(link: Link, tokens: Sequence[int]) -> list[int]:
    """Return the ids as a new list, or raise for one that the model does not have."""
    size, valid = link.vocabulary.size, link.vocabulary.valid_mask
    for token in tokens:
        if not isinstance(token, int) or isinstance(token, bool):
            raise TypeError(f"a token id must be an int, not {type(token).__name__}")
        if not (0 <= token < size and allows(valid, token)):
            raise ValueError(f"token id {token} is not in the model's vocabulary")
    return list(tokens)


def check_mask(mask: bytes) -> None:
    if mask == bytes(len(mask)):
        raise ValueError("the mask allows no token")


def as_bytes(name: str, value: object) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    raise TypeError(f"{name} must be str or bytes, not {type(value).__name__}")


def as_json(value: object) -> bytes:
    encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    if len(encoded) > MAX_PROGRAM_BYTES:
        limit = MAX_PROGRAM_BYTES // MIB
        raise ValueError(f"the value is {len(encoded)} bytes of JSON; the limit is {limit} MiB")
    return encoded

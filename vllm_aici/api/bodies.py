"""Reads request bodies, within a limit."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import Request
from starlette.types import Message, Receive

from vllm_aici.errors import Refusal
from vllm_aici.text import check_keys, decode_text

Body = TypeVar("Body")
# A backslash, a surrogate pair, or else half of one.
_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(\\ud[89a-f][\da-f]{2})", re.IGNORECASE
)


async def read_body(request: Request, limit: int, what: str) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise Refusal(f"{what} is larger than the limit of {limit} bytes", 413)
    return bytes(body)


async def read_json(request: Request, limit: int, kind: type[Body]) -> Body:
    return decode_json(await read_body(request, limit, "the request"), kind)


def decode_json(body: bytes, kind: type[Body]) -> Body:
    try:
        text = decode_text(body, "the body")
        check_keys(text)
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        cause = str(error)[:300]
        # msgspec has several messages for this, and some mislead.
        if type(error) is msgspec.DecodeError and (half := _lone_surrogate(body)):
            cause = f"{half} is a lone surrogate: half of a UTF-16 pair, and not a character"
        raise Refusal(f"bad request: {cause}") from None


def _lone_surrogate(body: bytes) -> str:
    return next((match[1].decode() for match in _ESCAPE.finditer(body) if match[1]), "")


def inspecting(receive: Receive, inspect: Callable[[bytes], None]) -> Receive:
    """For a middleware: `inspect` sees the whole body just before the route does."""
    chunks: list[bytes] = []

    async def inspected() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                inspect(b"".join(chunks))
                chunks.clear()
        return message

    return inspected

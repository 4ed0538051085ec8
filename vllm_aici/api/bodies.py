"""Reads request bodies, within a limit."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import Request
from starlette.types import Message, Receive

from vllm_aici.errors import Refusal
from vllm_aici.text import check_keys, decode_text

Body = TypeVar("Body")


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
        raise Refusal(f"bad request: {str(error)[:300]}") from None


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

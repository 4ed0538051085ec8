"""Reads request bodies, within a limit."""

import codecs
from typing import TypeVar

import msgspec
from fastapi import Request

from vllm_aici.errors import Refusal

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
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"bad request: {error}") from None

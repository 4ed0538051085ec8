"""Replies that take a while, and must end their run if the client goes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from vllm_aici.errors import Refusal

T = TypeVar("T")


class EventResponse(StreamingResponse):
    def __init__(self, events: AsyncIterator[Any], close: Callable[[], None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_lines(events), headers=headers, media_type="text/event-stream")
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in `_lines`, which never starts if the client has already gone.
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._close()


async def while_connected(
    request: Request, work: Coroutine[Any, Any, T], close: Callable[[], None]
) -> T:
    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watcher = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Refusal("the client has gone", 499)
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()
        close()


async def _lines(events: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    async for event in events:
        json = msgspec.json.encode(event)
        # Readers that use `str.splitlines` would break the line at these.
        for separator in "\x85\u2028\u2029":
            json = json.replace(separator.encode(), b"\\u%04x" % ord(separator))
        yield b"data: %s\n\n" % json
    yield b"data: [DONE]\n\n"

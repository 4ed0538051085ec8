"""Makes a full queue a 429 on vLLM's own endpoints, and a request that can never fit a 400."""

import asyncio
import json
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_aici.api.exchange import Exchange, current_exchange
from vllm_aici.config import Config, flag
from vllm_aici.errors import RETRY_HEADERS, Refusal

# An engine refuses a run between two steps. A stream that has no word by then gets its headers.
HOLD_S = 2.0


def expect_runs() -> None:
    """Say, before its stream starts, that the request being served has a controller."""
    if exchange := current_exchange.get():
        exchange.expects_runs = True


def record_refusal(refusal: Refusal) -> None:
    """A stream that has yet to start then gets the refusal's status, not an error event."""
    if exchange := current_exchange.get():
        exchange.refusal = refusal


def count_runs(count: int, config: Config) -> None:
    """`n`, and each of a list of prompts, multiplies the runs that one request starts at once."""
    if (exchange := current_exchange.get()) is None:
        return
    count += sum(len(prompt.choices) for prompt in exchange.prompts)
    if count > (most := 2 * config.max_sequences):
        raise Refusal(
            f"n times the number of prompts may be at most {most} with a controller (twice "
            f"{flag('max_sequences')})"
        )


class OverloadMiddleware:
    """vLLM starts a stream with status 200 before the engine has seen the request.

    It stands inside `ExchangeMiddleware`.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (exchange := current_exchange.get()) is None:
            return await self._app(scope, receive, send)
        reply = _Reply(exchange, scope, receive, send)
        try:
            await self._app(scope, receive, reply.send)
        finally:
            if reply.timer:
                reply.timer.cancel()


class _Reply:
    def __init__(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        self.timer: asyncio.Task[None] | None = None
        self._exchange = exchange
        self._connection = scope, receive, send
        self._send = send
        self._held: Message | None = None
        self._replaced = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and self._exchange.expects_runs:
            headers = MutableHeaders(scope=message)
            if message["status"] == HTTPStatus.TOO_MANY_REQUESTS:
                headers.update(RETRY_HEADERS)
            elif headers.get("content-type", "").startswith("text/event-stream"):
                self._held = message
                self.timer = asyncio.create_task(self._release_later())
                return
        elif self.timer:
            timer, self.timer = self.timer, None
            if self._held is None:
                await timer  # it may be in the middle of sending
            else:
                timer.cancel()
                await self._release(self._held, message.get("body", b""))
        if not self._replaced:
            await self._send(message)

    async def _release_later(self) -> None:
        await asyncio.sleep(HOLD_S)
        start, self._held = self._held, None
        assert start is not None
        await self._send(start)

    async def _release(self, start: Message, first_event: bytes) -> None:
        document, refusal = _error_in(first_event), self._exchange.refusal
        error = document.get("error", {})
        if error.get("code") == 429 or error.get("type") == "rate_limit_error":
            response = JSONResponse(document, HTTPStatus.TOO_MANY_REQUESTS, RETRY_HEADERS)
        elif error and refusal:
            response = JSONResponse(document, refusal.status)
        else:
            return await self._send(start)
        self._replaced = True
        await response(*self._connection)


def _error_in(event: bytes) -> dict:
    """The event's JSON if it reports an error. It is then what an unstreamed reply would hold."""
    try:
        document = json.loads(event.partition(b"data: ")[2])
    except ValueError:
        return {}
    return document if document.get("error") else {}

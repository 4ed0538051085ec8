"""`POST /v1/run`, and the answers to a run's `ask`."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from vllm_aici import wire
from vllm_aici.api.bodies import decode_json, read_body, read_json
from vllm_aici.api.service import Int64, RunRequest, Service, run_spec, unknown_fields
from vllm_aici.api.spelling import Speller
from vllm_aici.api.stream import RunStream
from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry
from vllm_aici.registry.stacks import Stacks

# A program, its argument and a prompt, each of which JSON's escapes may inflate.
MAX_BODY_BYTES = 64 * MIB


class Answer(msgspec.Struct):
    ask_id: Int64
    value: msgspec.Raw


def router(service: Service, registry: Registry) -> APIRouter:
    routes, stacks = APIRouter(), Stacks(registry)

    @routes.post("/v1/run")
    async def run(request: Request) -> Response:
        body, names = await _parse(request)
        if body.spell_tokens and body.stream is False:
            raise Refusal("spell_tokens needs a stream")
        preset = body.model if body.model in stacks.presets else None
        spec = run_spec(stacks, f"run-{uuid.uuid4()}", body, request.state.aici_admin)
        initial = wire.InitialRun(spec.run_id, int(time.time()), preset or service.model(body))
        stream = await service.start_run(spec, body, request)
        stream.transcript.warnings += unknown_fields(names)
        if body.stream is not False:
            return _EventResponse(initial, stream, bool(body.spell_tokens))
        await _read_all(stream, request)
        result = stream.transcript.result(initial.model)
        return Response(msgspec.json.encode(result), media_type="application/json")

    @routes.post("/v1/run/{run_id}/answers")
    async def answer(run_id: str, request: Request) -> dict[str, bool]:
        body = await read_json(request, MAX_PROGRAM_BYTES, Answer)
        if not await service.answer(run_id, body.ask_id, bytes(body.value)):
            raise Refusal(f"no run of this id waits for ask {body.ask_id}", 404)
        return {"accepted": True}

    return routes


async def _parse(request: Request) -> tuple[RunRequest, Iterable[str]]:
    """The request, and the names of the fields that it gave."""
    if "controller" not in request.query_params:
        json = await read_body(request, MAX_BODY_BYTES, "the request")
        return decode_json(json, RunRequest), decode_json(json, dict[str, msgspec.Raw])
    raw = await read_body(request, MAX_PROGRAM_BYTES, "controller_arg")
    try:
        fields = {**request.query_params, "controller_arg": raw.decode("utf-8-sig")}
        return msgspec.convert(fields, RunRequest, strict=False), fields
    except (UnicodeDecodeError, msgspec.ValidationError) as error:
        raise Refusal(f"bad request: {error}") from None


async def _read_all(stream: RunStream, request: Request) -> None:
    async def close_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        stream.close()

    watcher = asyncio.create_task(close_on_disconnect())
    try:
        async for _ in stream.events():
            pass
    finally:
        watcher.cancel()
        stream.close()


class _EventResponse(StreamingResponse):
    def __init__(self, initial: wire.InitialRun, stream: RunStream, spell: bool) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._lines(initial), headers=headers, media_type="text/event-stream")
        self._stream = stream
        self._speller = Speller(stream.transcript) if spell else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in `_lines`, which never starts if the client has already gone.
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._stream.close()

    async def _lines(self, initial: wire.InitialRun) -> AsyncIterator[bytes]:
        yield _line(initial)
        async for event in self._stream.events():
            for spellings in self._speller.ahead_of(event) if self._speller else ():
                yield _line(spellings)
            yield _line(event)
        yield b"data: [DONE]\n\n"


def _line(event: wire.Event) -> bytes:
    json = msgspec.json.encode(event)
    # Readers that use `str.splitlines` would break the line at these.
    for separator in "\x85\u2028\u2029":
        json = json.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %s\n\n" % json

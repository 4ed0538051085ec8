"""`POST /v1/run`, and the answers to a run's `ask`."""

import time
import uuid
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, Request, Response

from vllm_aici import wire
from vllm_aici.api.auth import current_caller
from vllm_aici.api.bodies import read_body, read_json
from vllm_aici.api.service import Int64, RunRequest, Service, run_spec
from vllm_aici.api.spelling import Speller
from vllm_aici.api.sse import EventResponse, while_connected
from vllm_aici.api.stream import RunStream
from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry
from vllm_aici.registry.stacks import Stacks
from vllm_aici.text import decode_text

# A program, its argument and a prompt, each of which JSON's escapes may inflate.
MAX_BODY_BYTES = 64 * MIB


class Answer(msgspec.Struct):
    ask_id: Int64
    value: msgspec.Raw


def router(service: Service, registry: Registry) -> APIRouter:
    routes, stacks = APIRouter(), Stacks(registry)
    stacks.check_presets()

    @routes.post("/v1/run")
    async def run(request: Request) -> Response:
        body = await _parse(request)
        if body.spell_tokens and body.stream is False:
            raise Refusal("spell_tokens needs a stream")
        preset = body.model if body.model in stacks.presets else None
        spec = run_spec(stacks, f"run-{uuid.uuid4()}", body, current_caller.get())
        initial = wire.InitialRun(spec.run_id, int(time.time()), preset or service.model(body))
        stream = await service.start_run(spec, body, request)
        if body.stream is not False:
            return EventResponse(_events(initial, stream, bool(body.spell_tokens)), stream.close)
        await while_connected(request, _read_all(stream), stream.close)
        result = stream.transcript.result(initial.model)
        if stream.status >= 500:
            errors = (fork.error for fork in result.forks if fork.error)
            raise Refusal(next(errors, "the server aborted the run"), stream.status)
        return Response(msgspec.json.encode(result), media_type="application/json")

    @routes.post("/v1/run/{run_id}/answers")
    async def answer(run_id: str, request: Request) -> dict[str, bool]:
        body = await read_json(request, MAX_PROGRAM_BYTES, Answer)
        if not await service.answer(run_id, body.ask_id, bytes(body.value)):
            raise Refusal(f"no run of this id waits for ask {body.ask_id}", 404)
        return {"accepted": True}

    return routes


async def _parse(request: Request) -> RunRequest:
    if "controller" not in request.query_params:
        return await read_json(request, MAX_BODY_BYTES, RunRequest)
    raw = await read_body(request, MAX_PROGRAM_BYTES, "controller_arg")
    try:
        fields = {**request.query_params, "controller_arg": decode_text(raw, "the body")}
        return msgspec.convert(fields, RunRequest, strict=False)
    except ValueError as error:
        raise Refusal(f"bad request: {str(error)[:300]}") from None


async def _read_all(stream: RunStream) -> None:
    async for _ in stream.events():
        pass


async def _events(
    initial: wire.InitialRun, stream: RunStream, spell: bool
) -> AsyncIterator[wire.Event]:
    speller = Speller(stream.transcript) if spell else None
    yield initial
    async for event in stream.events():
        for spellings in speller.ahead_of(event) if speller else ():
            yield spellings
        yield event

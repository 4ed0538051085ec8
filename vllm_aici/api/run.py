"""`POST /v1/run`, and the answers to a run's `ask`."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable

import msgspec
from fastapi import APIRouter, Request, Response

from vllm_aici import wire
from vllm_aici.api.bodies import decode_json, read_body, read_json
from vllm_aici.api.service import Int64, RunRequest, Service, run_spec, unknown_fields
from vllm_aici.api.spelling import Speller
from vllm_aici.api.sse import EventResponse, while_connected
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
    stacks.check_presets()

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
            return EventResponse(_events(initial, stream, bool(body.spell_tokens)), stream.close)
        await while_connected(request, _read_all(stream), stream.close)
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

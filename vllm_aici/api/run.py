"""`POST /v1/run`, and the answers to a run's `ask`."""

import time
import uuid
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from vllm_aici import wire
from vllm_aici.api.auth import current_caller
from vllm_aici.api.bodies import read_body, read_json
from vllm_aici.api.rollout import Observation, Rollout
from vllm_aici.api.service import Int64, RunRequest, Service, run_spec
from vllm_aici.api.shadow import PlainReply
from vllm_aici.api.spelling import Speller
from vllm_aici.api.sse import EventResponse, while_connected
from vllm_aici.api.stream import RunStream
from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.core.conversation import pack_conversation
from vllm_aici.core.events import RunSpec
from vllm_aici.errors import Refusal
from vllm_aici.protocol import RequestInfo
from vllm_aici.text import decode_text

# A program, its argument and a prompt, each of which JSON's escapes may inflate.
MAX_BODY_BYTES = 64 * MIB
_Events = AsyncIterator[wire.StreamEvent]


class Answer(msgspec.Struct):
    ask_id: Int64
    value: msgspec.Raw


def router(service: Service, rollout: Rollout) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/run")
    async def run(request: Request) -> Response:
        body, table = await _parse(request), rollout.presets.table
        if body.spell_tokens and body.stream is False:
            raise Refusal("spell_tokens needs a stream")
        assignment = table.assign(body.model, body.user)
        named = body.model if body.model in table.presets else None
        body.model = None if named else body.model
        has_stack = named or body.controllers is not None
        if body.controller_arg is None if body.controller is not None else not has_stack:
            raise Refusal(
                "give controller and controller_arg, neither of them null, or controllers"
            )
        observation, run_id = rollout.observe(assignment), f"run-{uuid.uuid4()}"
        with observation.refusals():
            spec = run_spec(rollout.stacks, run_id, body, assignment.enforced, current_caller.get())
            initial = wire.InitialRun(run_id, int(time.time()), named or service.model(body))
            stream = await service.start_run(spec, body, request)

        def close() -> None:
            stream.close()
            observation.end()

        events = _observed(stream, observation, spec, body)
        if body.stream is not False:
            speller = Speller(stream.transcript) if body.spell_tokens else None
            return EventResponse(_events(initial, events, speller), close)
        await while_connected(request, _read_all(events), close)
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


async def _observed(
    stream: RunStream, observation: Observation, spec: RunSpec, body: RunRequest
) -> _Events:
    async for event in stream.events():
        if isinstance(event, wire.RunDelta) and any(fork.text for fork in event.forks):
            observation.on_text()
        yield event
    observation.end(stream.status)
    if observation.in_shadow and stream.status == 200:
        prompt, forks = stream.transcript.prompt, stream.transcript.result("").forks
        fork = next((fork for fork in forks if fork.finish_reason != "abort"), None)
        if fork and (tokens := fork.token_ids[len(prompt) :]):
            request = RequestInfo(len(tokens) + (fork.finish_reason != "length"))
            options = spec.stack.options
            options = options if spec.program else replace(options, ignore_eos=spec.ignore_eos)
            reply = PlainReply(spec.run_id, prompt, tokens, request, options)
            conversation = pack_conversation(body.messages, body.tools)
            observation.on_reply(reply._replace(conversation=conversation))


async def _read_all(events: _Events) -> None:
    async for _ in events:
        pass


async def _events(
    initial: wire.InitialRun, events: _Events, speller: Speller | None
) -> AsyncIterator[wire.Event]:
    yield initial
    async for event in events:
        for spellings in speller.ahead_of(event) if speller else ():
            yield spellings
        yield event

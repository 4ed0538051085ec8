"""OpenAI's chat and completions, with controllers in `vllm_xargs` as on vLLM."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from vllm_aici.api.auth import current_caller
from vllm_aici.api.bodies import read_json
from vllm_aici.api.exchange import aici_field, prediction_details, user_of
from vllm_aici.api.rollout import Observation, Rollout
from vllm_aici.api.run import MAX_BODY_BYTES
from vllm_aici.api.shadow import PlainReply
from vllm_aici.api.sse import EventResponse, while_connected
from vllm_aici.backends.llamacpp import calls, requests
from vllm_aici.backends.llamacpp.choices import Choice, Delta
from vllm_aici.backends.llamacpp.engine import Listener
from vllm_aici.backends.llamacpp.requests import OpenAIRequest, StreamOptions
from vllm_aici.backends.llamacpp.service import LlamaService
from vllm_aici.core.events import Outcome, RunSpec
from vllm_aici.core.run import Run
from vllm_aici.errors import RETRY_HEADERS, ControllerError, Refusal
from vllm_aici.protocol import Format, ReplyOptions
from vllm_aici.registry.formats import predicted_text, reply_format
from vllm_aici.registry.stacks import Preset, Stacks, parse


def router(service: LlamaService, rollout: Rollout) -> APIRouter:
    routes = APIRouter()

    async def respond(request: Request, chat: bool) -> Response:
        try:
            fields = await read_json(request, MAX_BODY_BYTES, dict[str, Any])
            body, prompts = requests.parse(fields, chat)
            table = rollout.presets.table
            model = body.model if body.model in table.presets else service.model(body)
            assignment = table.assign(body.model, user_of(fields))
            reply = _Reply(service, body, model or "", observation := rollout.observe(assignment))
            with observation.refusals():
                required = calls.required_format(service.engine.context.vocabulary, body)
                spec, added = _spec(rollout.stacks, body, assignment.enforced, required)
                await reply.start(spec, prompts, added)
            if body.stream:
                return EventResponse(reply.chunks(), reply.close)
            whole = await while_connected(request, reply.whole(), reply.close)
            return Response(msgspec.json.encode(whole), media_type="application/json")
        except Refusal as refusal:
            return _refused(refusal)

    @routes.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, chat=True)

    @routes.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await respond(request, chat=False)

    @routes.post("/v1/responses")
    @routes.post("/v1/messages")
    async def refuse(request: Request) -> Response:
        advice = "use /v1/chat/completions"
        return _refused(Refusal(f"on llama.cpp there is no {request.url.path}; {advice}", 404))

    return routes


def _spec(
    stacks: Stacks, body: OpenAIRequest, preset: Preset | None, required: Format | None
) -> tuple[RunSpec, range]:
    """The run, and the places in its stack of entries that neither client nor operator named."""
    guards = calls.guards(body)
    resolved = stacks.resolve([*guards, *parse(body.vllm_xargs)], preset, current_caller.get())
    # `Choice` sees to the stops, so they alone need no controller.
    stops = body.stops if resolved.entries else []
    ignore_eos = bool(body.ignore_eos)
    options = ReplyOptions(
        required or reply_format(body.response_format), stops, body.stop_token_ids, ignore_eos
    )
    spec = resolved.spec(options, predicted_text(body.prediction))
    stack = replace(spec.stack, options=replace(options, stop=body.stops))
    added = range(resolved.private, resolved.private + len(guards))
    return replace(spec, reply=True, ignore_eos=ignore_eos, stack=stack), added


def _refused(refusal: Refusal) -> Response:
    headers = RETRY_HEADERS if refusal.status == 429 else {}
    body = msgspec.json.encode(_error(refusal))
    return Response(body, refusal.status, headers, "application/json")


def _error(refusal: Refusal) -> dict[str, Any]:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.status}}


class _Reply:
    _abort: Callable[[], None]
    _added: range  # entries of the stack whose results the client does not expect

    def __init__(
        self, service: LlamaService, body: OpenAIRequest, model: str, observation: Observation
    ) -> None:
        self._observation = observation
        self._service = service
        self._body = body
        self._chat = body.messages is not None
        self._deltas = asyncio.Queue[Delta]()
        self._replies: list[PlainReply] = []  # by choice, as far as they have come
        self._outcomes: list[Outcome] = []
        self._prompt_tokens = 0
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def start(
        self, spec: RunSpec, prompts: list[str | list[int] | None], added: range
    ) -> None:
        self._added = added
        body, context = self._body, self._service.engine.context
        if (wanted := body.n * len(prompts)) > (most := 2 * context.config.max_sequences):
            raise Refusal(f"{wanted} choices are more than {most}, twice --aici-max-sequences")
        self._check_ids("stop_token_ids", body.stop_token_ids)
        loop = asyncio.get_running_loop()

        def post(delta: Delta) -> None:
            loop.call_soon_threadsafe(self._deltas.put_nowait, delta)

        spec = replace(spec, request_id=str(self._head["id"]))
        listeners: dict[Run, Listener] = {}
        for prompt in prompts:
            tokens = await self._tokenize(prompt)
            self._prompt_tokens += len(tokens)
            for i in range(body.n):
                own = replace(body, seed=None if body.seed is None else body.seed + i)
                run = self._service.make_run(spec, own, tokens)
                known = run.request, spec.stack.options, run.spec.chat, run.spec.conversation
                self._replies.append(PlainReply(spec.request_id, tokens, [], *known))
                may_call = body.tools and body.tool_choice != "none"
                splitter = (
                    calls.CallSplitter(context.vocabulary, body, tokens) if may_call else None
                )
                listeners[run] = Choice(len(listeners), run, bool(body.stream), post, splitter)
        self._abort = await self._service.submit(listeners)

    def close(self) -> None:
        self._abort()
        self._observation.end()

    async def whole(self) -> dict[str, Any]:
        deltas = sorted([delta async for delta in self._read()], key=lambda delta: delta.choice)
        choices = [self._choice(delta, "message") for delta in deltas]
        kind = "chat.completion" if self._chat else "text_completion"
        head = {**self._head, "object": kind, **self._chat_prompt()}
        return {**head, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head = {
            **self._head,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
        }
        options = self._body.stream_options or StreamOptions()

        def so_far() -> dict[str, Any]:
            return {"usage": self._usage()} if options.continuous_usage_stats else {}

        for index in range(len(self._replies) if self._chat else 0):
            opening = self._choice(Delta(index, ""), "delta")
            opening["delta"]["role"] = "assistant"
            yield {**head, **self._chat_prompt(), "choices": [opening], **so_far()}
        try:
            async for delta in self._read():
                yield {**head, "choices": [self._choice(delta, "delta")], **so_far()}
        except Refusal as refusal:
            yield _error(refusal)
            return
        if options.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    async def _tokenize(self, prompt: str | list[int] | None) -> list[int]:
        if not isinstance(prompt, list):
            return await self._service.tokenize(replace(self._body, prompt=prompt))
        self._check_ids("prompt", prompt)
        return prompt

    def _check_ids(self, name: str, tokens: list[int]) -> None:
        try:
            self._service.engine.context.checks.tokens(tokens)
        except ControllerError as error:
            raise Refusal(f"{name}: {error}") from None

    async def _read(self) -> AsyncIterator[Delta]:
        left = len(self._replies)
        while left:
            delta = await self._deltas.get()
            if delta.error:
                self._observation.end(delta.status)
                raise Refusal(delta.error, delta.status)
            self._observation.on_text()
            (reply := self._replies[delta.choice]).tokens.extend(delta.tokens)
            if delta.finish_reason and self._observation.in_shadow:
                self._observation.on_reply(reply)
            self._outcomes += [delta.outcome] if delta.outcome else []
            left -= delta.finish_reason is not None
            if not left:
                self._observation.end(200)
            yield delta

    def _choice(self, delta: Delta, key: str) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": delta.choice, "logprobs": None}
        choice |= {"finish_reason": delta.finish_reason, "stop_reason": delta.stop}
        if not self._chat:
            choice["text"] = delta.text
        else:
            role = {"role": "assistant"} if key == "message" else {}
            choice[key] = {**role, "content": delta.text}
            if delta.calls:
                content = delta.text if delta.text.strip() else None
                choice[key] |= {"content": content, "tool_calls": delta.calls}
        if outcome := delta.outcome:
            results = [r for place, r in enumerate(outcome.results) if place not in self._added]
            choice["aici"] = aici_field(replace(outcome, results=results))
        if self._body.return_token_ids:
            choice["token_ids"] = list(delta.tokens)
            reply = self._replies[delta.choice]
            if not self._chat and len(reply.tokens) == len(delta.tokens):  # in the first chunk
                choice["prompt_token_ids"] = reply.prompt
        return choice

    def _chat_prompt(self) -> dict[str, list[int]]:
        is_asked = self._chat and self._body.return_token_ids
        return {"prompt_token_ids": self._replies[0].prompt} if is_asked else {}

    def _usage(self) -> dict[str, Any]:
        details = self._body.prediction and prediction_details(self._outcomes)
        prompt, completion = self._prompt_tokens, sum(len(r.tokens) for r in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            **({"completion_tokens_details": details} if details else {}),
        }

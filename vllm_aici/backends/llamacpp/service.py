"""What the routes ask of the engine's thread."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import Request
from msgspec.structs import replace

from vllm_aici.api.service import Description, RunRequest, request_info
from vllm_aici.api.stream import RunStream
from vllm_aici.backends.llamacpp.engine import Engine, Listener
from vllm_aici.controller.chat import check_kwargs, render_chat
from vllm_aici.core.conversation import pack_conversation
from vllm_aici.core.events import Penalties, RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.transcript import Transcript
from vllm_aici.errors import Refusal
from vllm_aici.protocol import ChatFormat

_encode = msgspec.msgpack.encode


class LlamaService:
    def __init__(self, engine: Engine, name: str) -> None:
        self.engine = engine
        self.name = name
        self._context = context = engine.context
        self._max_prompt_chars = context.max_model_len * max(map(len, context.vocabulary.tokens))

    async def describe(self) -> Description:
        context, pool = self._context, self.engine.pool
        versions = {"llama_cpp_python": version("llama-cpp-python")}
        return Description(
            versions, self.name, context.max_model_len, context.config, pool.layers, pool.modules
        )

    def model(self, body: RunRequest) -> str:
        if body.model and body.model != self.name:
            raise Refusal(f"the model {body.model[:80]!r} does not exist; see /v1/models", 404)
        return self.name

    async def answer(self, run_id: str, ask_id: int, json: bytes) -> bool:
        answer = partial(self.engine.host.answer, run_id, ask_id, json)
        return await asyncio.wrap_future(self.engine.call(answer))

    async def start_run(self, spec: RunSpec, body: RunRequest, request: Request) -> RunStream:
        run = self.make_run(spec, body, await self.tokenize(body))
        loop, reports = asyncio.get_running_loop(), asyncio.Queue[tuple[bytes, bool]]()

        def listen(run: Run) -> bool:
            # Waking this thread for every token would take a core from the model.
            if body.stream is not False or run.done:
                loop.call_soon_threadsafe(reports.put_nowait, (_encode(run.report()), run.done))
            return False

        async def relay() -> AsyncGenerator[None, None]:
            done = False
            while not done:
                report, done = await reports.get()
                stream.put(report)
                yield

        abort = await self.submit({run: listen})
        stream = RunStream(
            Transcript(spec.run_id, list(run.prompt), self._context.vocabulary), relay()
        )
        stream.on_end(abort)
        return stream

    def make_run(self, spec: RunSpec, body: RunRequest, prompt: list[int]) -> Run:
        request = request_info(body, max(1, len(prompt)), self._context.max_model_len, "--ctx-size")
        chat = ChatFormat(msgspec.json.encode(body.chat_template_kwargs or {}))
        asked = body.penalties(self._context.vocabulary.size)
        penalties = None if asked == Penalties() else asked
        spec = replace(
            spec,
            priority=body.priority or 0,
            chat=chat,
            conversation=pack_conversation(
                body.messages, body.tools, getattr(body, "tool_choice", None)
            ),
            penalties=penalties,
        )
        return Run(self._context, spec, prompt, request)

    async def submit(self, listeners: dict[Run, Listener]) -> Callable[[], None]:
        """Return a function that ends these runs. Call it once their client has gone."""

        def abort() -> None:
            for run in listeners:
                self.engine.abort(run)

        try:
            await asyncio.wrap_future(self.engine.submit(listeners))
        except asyncio.CancelledError:
            abort()
            raise
        return abort

    async def tokenize(self, body: RunRequest) -> list[int]:
        vocabulary = self._context.vocabulary
        messages = body.messages
        parts = [*(messages or ()), *(body.tools or ())]
        if len(body.prompt or "") + sum(map(_length, parts)) > self._max_prompt_chars:
            length = self._context.max_model_len
            raise Refusal(f"the prompt is longer than the model's context of {length} (--ctx-size)")
        if messages is None:
            render = partial(vocabulary.tokenize_prompt, body.prompt or "")
        else:
            tools, kwargs = body.tools or None, body.chat_template_kwargs
            render = partial(render_chat, vocabulary, messages, tools, kwargs=kwargs)
        try:
            check_kwargs(body.chat_template_kwargs)  # beside a prompt, they are for `chat()`
            return await asyncio.to_thread(render)
        except ValueError as error:
            raise Refusal(f"bad prompt or messages: {error}") from None


def _length(message: dict[str, Any]) -> int:
    return sum(len(str(value)) for value in message.values())

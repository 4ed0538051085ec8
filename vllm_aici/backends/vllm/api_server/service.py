"""What the routes ask of vLLM's server: tokenizing, adapters, and the engines."""

import asyncio
from typing import Any

import msgspec
import pydantic
from fastapi import Request
from jinja2 import TemplateError
from vllm import __version__ as vllm_version
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeCompletionRequest
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tracing import extract_trace_headers

from vllm_aici.api.metrics import Metrics
from vllm_aici.api.rollout import Rollout
from vllm_aici.api.service import Description, RunRequest, request_info
from vllm_aici.api.stream import RunStream
from vllm_aici.backends.vllm.api_server import conversions, frontend
from vllm_aici.backends.vllm.api_server.chat_format import IS_CHAT
from vllm_aici.backends.vllm.api_server.observer import Observer
from vllm_aici.backends.vllm.api_server.presets import serve_as_models
from vllm_aici.backends.vllm.engine.carriers import SPEC_KEY
from vllm_aici.backends.vllm.reasoning import reasoning_markers
from vllm_aici.backends.vllm.setup import config_of, tokenizer_spec
from vllm_aici.controller.chat import check_kwargs
from vllm_aici.core.conversation import pack_conversation
from vllm_aici.core.events import RunSpec
from vllm_aici.core.sampling import resolve
from vllm_aici.core.transcript import Transcript
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Sampling
from vllm_aici.vocabulary import Vocabulary


class VllmService:
    def __init__(self, rollout: Rollout, needs_key: bool) -> None:
        self._rollout = rollout
        self._needs_key = needs_key

    async def start(self, engine: Any, state: Any) -> None:
        self._engine = engine
        self._models = models = state.openai_serving_models
        self._tokenization = state.serving_tokenization
        self._vocabulary = Vocabulary(tokenizer_spec(engine.vllm_config))
        metrics, is_base_model = Metrics(models.model_name()), models.is_base_model
        frontend.metrics_readers.append(metrics.record)
        self._rollout.start(
            metrics,
            self._vocabulary,
            engine.model_config.max_model_len,
            is_model=lambda name: is_base_model(name) or name in models.lora_requests,
        )
        engine.input_processor.aici.serve(self._rollout.presets, self._needs_key)
        serve_as_models(models, self._rollout.presets)
        Observer(engine, self._rollout, reasoning_markers(engine.vllm_config) is not None)

    async def describe(self) -> Description:
        options = config_of(self._engine.vllm_config)
        assert options is not None
        sandbox, *_ = await self._engine.engine_core.call_utility_all_async("aici_sandbox_info")
        length = self._engine.model_config.max_model_len
        name = self._models.model_name()
        return Description({"vllm": vllm_version}, name, length, options, **sandbox)

    def model(self, body: RunRequest) -> str:
        return self._models.model_name(self._adapter(body))

    async def answer(self, run_id: str, ask_id: int, json: bytes) -> bool:
        core = self._engine.engine_core
        return any(await core.call_utility_all_async("aici_answer", run_id, ask_id, json))

    async def start_run(self, spec: RunSpec, body: RunRequest, request: Request) -> RunStream:
        prompt, rendered = await self._render(body, request)
        run_id, conversation = spec.run_id, pack_conversation(body.messages, body.tools)
        spec = msgspec.structs.replace(spec, empty_prompt=not prompt, conversation=conversation)
        sizes = self._engine.model_config.max_model_len, self._vocabulary.size
        outputs = self._engine.generate(
            rendered,
            carrier_params(body, spec, max(1, len(prompt)), *sizes),
            run_id,
            lora_request=self._adapter(body),
            trace_headers=extract_trace_headers(request.headers) or None,
            priority=body.priority or 0,
            reasoning_parser_kwargs={
                "chat_template_kwargs": body.chat_template_kwargs or {},
                IS_CHAT: body.messages is not None,
            },
        )
        stream = RunStream(Transcript(run_id, prompt, self._vocabulary), outputs)
        frontend.report_readers[run_id] = stream.put
        stream.on_end(lambda: frontend.report_readers.pop(run_id))
        try:
            await stream.accepted()
        except GracefulHTTPError as error:
            raise Refusal(error.message, error.http_status) from None
        except VLLMClientError as error:
            raise Refusal(str(error)) from None
        except asyncio.CancelledError:
            stream.close()
            raise
        return stream

    def _adapter(self, body: RunRequest) -> Any:
        if not body.model or self._models.is_base_model(body.model):
            return None
        if body.model not in self._models.lora_requests:
            raise Refusal(f"the model {body.model[:80]!r} does not exist", 404)
        return self._models.lora_requests[body.model]

    async def _render(self, body: RunRequest, request: Request) -> tuple[list[int], Any]:
        """The prompt's tokens, and the engine's input, which holds its images too."""
        if body.messages == []:
            raise Refusal("messages must be a list of at least one message")
        try:
            check_kwargs(body.chat_template_kwargs)
            if body.messages is None:
                asked = TokenizeCompletionRequest(prompt=body.prompt or "")
                reply = await self._tokenization.create_tokenize(asked, request)
            else:
                chat = ChatCompletionRequest(
                    messages=body.messages,
                    tools=body.tools or None,
                    chat_template_kwargs=body.chat_template_kwargs,
                    cache_salt=body.cache_salt,
                )
                chat.tool_choice = None  # the tools are rendered, and no parser is needed
                reply = await self._tokenization.online_renderer.render_chat(chat)
        except (pydantic.ValidationError, VLLMClientError, TemplateError, ValueError) as error:
            raise Refusal(f"bad prompt or messages: {error}") from None
        if error_info := getattr(reply, "error", None):
            raise Refusal(error_info.message, error_info.code)
        if body.messages is not None:
            _, (rendered,) = reply
            return list(map(int, rendered["prompt_token_ids"])), rendered
        # vLLM refuses an empty prompt, even for a request that it never runs.
        tokens = reply.tokens or self._vocabulary.tokenize(" ")
        return reply.tokens, tokens_input(tokens, cache_salt=body.cache_salt)


def carrier_params(
    body: RunRequest, spec: RunSpec, prompt_len: int, max_model_len: int, vocab_size: int
) -> SamplingParams:
    asked = request_info(body, prompt_len, max_model_len, "--max-model-len")
    values = resolve(Sampling(), asked)
    penalties = body.penalties(vocab_size)
    return SamplingParams(
        max_tokens=values.max_tokens,
        temperature=values.temperature,
        top_p=values.top_p,
        top_k=values.top_k,
        min_p=values.min_p,
        presence_penalty=penalties.presence,
        frequency_penalty=penalties.frequency,
        repetition_penalty=penalties.repetition,
        logit_bias=penalties.logit_bias or None,
        seed=values.seed,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        extra_args={SPEC_KEY: msgspec.msgpack.encode(spec), **conversions.truncation(body)},
    )

"""What the routes ask of vLLM's server: tokenizing, adapters, and the engines."""

import asyncio
from typing import Any

import msgspec
import pydantic
from fastapi import Request
from jinja2 import TemplateError
from vllm import __version__ as vllm_version
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_aici import __version__, config
from vllm_aici.api.metrics import Metrics
from vllm_aici.api.service import RunRequest
from vllm_aici.api.stream import RunStream
from vllm_aici.backends.vllm.api_server import frontend
from vllm_aici.backends.vllm.engine.carriers import SPEC_KEY
from vllm_aici.backends.vllm.setup import config_of, tokenizer_spec
from vllm_aici.core.events import RunSpec
from vllm_aici.core.sampling import resolve
from vllm_aici.core.transcript import Transcript
from vllm_aici.errors import Refusal
from vllm_aici.protocol import RequestInfo, Sampling
from vllm_aici.registry import Registry
from vllm_aici.vocabulary import Vocabulary


class VllmService:
    def __init__(self, registry: Registry, needs_key: bool) -> None:
        self._registry = registry
        self._needs_key = needs_key

    async def start(self, engine: Any, state: Any) -> None:
        self._engine = engine
        engine.input_processor.aici.needs_key = self._needs_key
        self._models = state.openai_serving_models
        self._tokenization = state.serving_tokenization
        self._vocabulary = Vocabulary(tokenizer_spec(engine.vllm_config))
        frontend.metrics_readers.append(Metrics(self._models.model_name()).record)

    async def info(self) -> dict[str, Any]:
        options = config_of(self._engine.vllm_config)
        assert options is not None
        limits = msgspec.structs.asdict(options)
        for private in "store", "controllers", "admin_key":
            del limits[private]
        sandbox, *_ = await self._engine.engine_core.call_utility_all_async("aici_sandbox_info")
        return {
            "versions": {"vllm_aici": __version__, "vllm": vllm_version},
            "model": self._models.model_name(),
            "limits": {
                **limits,
                "max_model_len": self._engine.model_config.max_model_len,
                "max_program_bytes": config.MAX_PROGRAM_BYTES,
                "max_upload_bytes": config.MAX_UPLOAD_BYTES,
                "max_variable_bytes": config.MAX_VARIABLE_BYTES,
                "max_log_bytes": config.MAX_LOG_BYTES,
            },
            "sandbox": sandbox["layers"],
            "modules": sandbox["modules"],
        }

    def model(self, body: RunRequest) -> str:
        return self._models.model_name(self._adapter(body))

    async def answer(self, run_id: str, ask_id: int, json: bytes) -> bool:
        core = self._engine.engine_core
        return any(await core.call_utility_all_async("aici_answer", run_id, ask_id, json))

    async def start_run(self, run_id: str, body: RunRequest, request: Request) -> RunStream:
        if body.controller_arg is None:
            raise Refusal("controller_arg must not be null")
        text = "" if body.controller_input is None else frontend.as_text(body.controller_input)
        program, arg = self._registry.resolve(
            body.controller,
            frontend.as_text(body.controller_arg),
            text,
            admin=request.state.aici_admin,
        )
        if program is None and isinstance(body.controller_arg, str) and body.messages is None:
            body.prompt = body.controller_arg
        prompt = await self._tokenize(body, request)
        spec = RunSpec(
            program,
            arg,
            run_id,
            can_ask=body.stream is not False,
            empty_prompt=not prompt,
            ignore_eos=body.ignore_eos is not False,
        )
        outputs = self._engine.generate(
            # vLLM refuses an empty prompt, even for a request that it never runs.
            tokens_input(prompt or self._vocabulary.tokenize(" "), cache_salt=body.cache_salt),
            self._params(body, spec, max(1, len(prompt))),
            run_id,
            lora_request=self._adapter(body),
            priority=body.priority or 0,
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
            raise Refusal(f"the model {body.model!r} does not exist", 404)
        return self._models.lora_requests[body.model]

    async def _tokenize(self, body: RunRequest, request: Request) -> list[int]:
        if body.messages is not None and body.prompt:
            raise Refusal("give prompt or messages, not both")
        if body.messages is not None and not (body.messages and all(map(_is_text, body.messages))):
            raise Refusal("messages must be a list of at least one message, with text alone")
        try:
            if body.messages is None:
                asked = TokenizeCompletionRequest(prompt=body.prompt or "")
            else:
                asked = TokenizeChatRequest(messages=body.messages)
            reply = await self._tokenization.create_tokenize(asked, request)
        except (pydantic.ValidationError, VLLMClientError, TemplateError, ValueError) as error:
            raise Refusal(f"bad prompt or messages: {error}") from None
        if error_info := getattr(reply, "error", None):
            raise Refusal(error_info.message, error_info.code)
        return reply.tokens

    def _params(self, body: RunRequest, spec: RunSpec, prompt_len: int) -> SamplingParams:
        room = self._engine.model_config.max_model_len - prompt_len
        if (body.max_tokens or 1) > room:
            raise Refusal(
                f"a prompt of {prompt_len} tokens and max_tokens of {body.max_tokens or 1} pass "
                f"the model's context of {room + prompt_len} (--max-model-len)"
            )
        asked = Sampling(body.temperature, body.top_p, body.top_k, body.min_p)
        values = resolve(asked, RequestInfo(body.max_tokens or room))
        return SamplingParams(
            **{**msgspec.structs.asdict(values), "seed": body.seed},
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args={SPEC_KEY: msgspec.msgpack.encode(spec)},
        )


def _is_text(message: dict[str, Any]) -> bool:
    content = message.get("content")
    if not isinstance(content, list):
        return True
    return all(isinstance(part, dict) and part.get("type") == "text" for part in content)

"""What the routes ask of a back end's server."""

from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
from fastapi import Request
from msgspec import Meta
from msgspec.structs import replace

from vllm_aici.api.stream import RunStream
from vllm_aici.config import Config
from vllm_aici.core.events import Penalties, RunSpec
from vllm_aici.core.sampling import overridden
from vllm_aici.errors import Refusal
from vllm_aici.protocol import ReplyOptions, RequestInfo, Sampling
from vllm_aici.registry import as_text
from vllm_aici.registry.access import Caller
from vllm_aici.registry.formats import predicted_text, reply_format
from vllm_aici.registry.stacks import FIELDS, Preset, Stacks, parse

Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Stop = Annotated[str, Meta(min_length=1, max_length=4096)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class RunRequest(msgspec.Struct, forbid_unknown_fields=True):
    """`null` means the default."""

    controller: str | None = None
    controller_arg: Any = None
    controller_input: Any = None
    controllers: Any = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    model: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: Int64 | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] | None = None
    response_format: dict[str, Any] | None = None
    prediction: Any = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    ignore_eos: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    priority: Int64 | None = None
    stream: bool | None = None
    spell_tokens: bool | None = None
    user: str | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def penalties(self, vocab_size: int) -> Penalties:
        bias = {}
        for key, value in (self.logit_bias or {}).items():
            if not (key.isdecimal() and len(key) < 10 and int(key) < vocab_size):
                raise Refusal(f"logit_bias: {key[:80]!r} is not a token id below {vocab_size}")
            bias[int(key)] = value
        presence, frequency = self.presence_penalty or 0.0, self.frequency_penalty or 0.0
        return Penalties(presence, frequency, self.repetition_penalty or 1.0, bias)


class Description(NamedTuple):
    versions: dict[str, str]  # the engine's
    model: str
    max_model_len: int
    config: Config
    layers: list[str]  # the parts of the jail in force
    modules: list[str]  # what a controller can import


class Service(Protocol):
    async def describe(self) -> Description: ...

    def model(self, body: RunRequest) -> str:
        """The name of the model that would serve `body`."""

    async def start_run(self, spec: RunSpec, body: RunRequest, request: Request) -> RunStream:
        """Return once the engine has accepted the run, or raise `Refusal`."""

    async def answer(self, run_id: str, ask_id: int, json: bytes) -> bool:
        """Resume an `ask`. Return whether it was open."""


def run_spec(
    stacks: Stacks, run_id: str, body: RunRequest, preset: Preset | None, caller: Caller
) -> RunSpec:
    """With no controller, this also moves the argument to `body.prompt`, as AICI has it."""
    if body.controller == "none" and (text := as_text(body.controller_arg)):
        if body.prompt or body.messages is not None:
            other = "prompt" if body.prompt else "messages"
            raise Refusal(f"for none, controller_arg is the prompt; give it or {other}, not both")
        body.prompt, body.controller_arg = text, ""
    fields = {name: value for name in FIELDS if (value := getattr(body, name)) is not None}
    resolved = stacks.resolve(parse(fields), preset, caller)
    if (name := resolved.preset) and body.logprobs is not None:
        raise Refusal(f"under the preset {name}, only the OpenAI endpoints give logprobs")
    if body.tools and body.messages is None:
        raise Refusal("tools go into the chat template, so they need messages")
    if body.messages is not None and body.prompt:
        raise Refusal("give prompt or messages, not both")
    options = ReplyOptions(
        reply_format(body.response_format),
        body.stops,
        ignore_eos=body.ignore_eos is True,
        keep_stop=False,
    )
    return replace(
        resolved.spec(options, predicted_text(body.prediction)),
        run_id=run_id,
        reply=bool(resolved.preset),
        top_logprobs=body.logprobs,
        can_ask=body.stream is not False,
        ignore_eos=body.ignore_eos is not False,
    )


def request_info(body: RunRequest, prompt_len: int, max_model_len: int, flag: str) -> RequestInfo:
    """`flag` is the one that sets `max_model_len`."""
    room = max_model_len - prompt_len
    if (body.max_tokens or 1) > room:
        raise Refusal(
            f"a prompt of {prompt_len} tokens and max_tokens of {body.max_tokens or 1} pass "
            f"the model's context of {max_model_len} ({flag})"
        )
    asked = Sampling(body.temperature, body.top_p, body.top_k, body.min_p)
    defaults = RequestInfo(body.max_tokens or room, seed=body.seed, cache_salt=body.cache_salt)
    return overridden(defaults, asked)

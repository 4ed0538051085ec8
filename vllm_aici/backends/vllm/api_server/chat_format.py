"""Tells a run what vLLM knows of its chat: the template's arguments, and whether it will think."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace
from vllm.v1.engine import EngineCoreRequest

from vllm_aici.backends.vllm.api_server.conversation import detach
from vllm_aici.backends.vllm.engine.carriers import SPEC_KEY
from vllm_aici.backends.vllm.reasoning import expects_thinking
from vllm_aici.core.events import RunSpec
from vllm_aici.protocol import ChatFormat

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# In `reasoning_parser_kwargs`, where `/v1/run` has a plain prompt and arguments for `chat`.
IS_CHAT = "aici_is_chat"


def add_chat_format(
    vllm_config: "VllmConfig", has_markers: bool, request: EngineCoreRequest
) -> None:
    """Call it once vLLM has set the request's `reasoning_parser_kwargs`, which only chats have."""
    params = request.sampling_params
    conversation = params and detach(params.extra_args or {})
    if params is None or type((params.extra_args or {}).get(SPEC_KEY)) is not bytes:
        return
    given, ended = request.reasoning_parser_kwargs, request.reasoning_ended
    chat = chat_format(vllm_config, has_markers, given, request.prompt_token_ids, ended)
    if chat != ChatFormat() or conversation:
        spec = msgspec.msgpack.decode(params.extra_args[SPEC_KEY], type=RunSpec)
        spec = replace(spec, chat=chat, conversation=conversation or spec.conversation)
        params.extra_args = {**params.extra_args, SPEC_KEY: msgspec.msgpack.encode(spec)}


def chat_format(
    vllm_config: "VllmConfig",
    has_markers: bool,
    parser_kwargs: dict[str, Any] | None,
    prompt: list[int],
    reasoning_ended: bool | None,
) -> ChatFormat:
    given = parser_kwargs or {IS_CHAT: False}
    kwargs = vllm_config.additional_config.get("aici_template_kwargs", {})
    kwargs = {**kwargs, **given.get("chat_template_kwargs", {})}
    thinks = (
        has_markers and given.get(IS_CHAT, True) and expects_thinking(vllm_config, kwargs, prompt)
    )
    if not (kwargs or thinks):
        return ChatFormat()
    json = msgspec.json.encode(kwargs, enc_hook=str)
    return ChatFormat(json, thinks, grammar_thinks=bool(reasoning_ended))


def keep_template_kwargs(
    resolve: Any, serving: Any, request: Any, parser: Any, kwargs: dict[str, Any], *args: Any
) -> dict[str, Any]:
    """Without a reasoning parser vLLM would not pass them on, and `chat` still needs them."""
    options = resolve(serving, request, parser, kwargs, *args)
    if options["reasoning_parser_kwargs"] is None and request.chat_template_kwargs:
        options["reasoning_parser_kwargs"] = {"chat_template_kwargs": request.chat_template_kwargs}
    return options

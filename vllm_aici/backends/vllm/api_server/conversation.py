"""Takes a request's chat along in its sampling parameters, whichever route it came by.

vLLM turns a request to `/v1/messages` into a chat completion, so there are two kinds to read.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_input_messages, construct_tool_dicts
from vllm.exceptions import VLLMClientError
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import SamplingParams

from vllm_aici.core.conversation import pack_conversation
from vllm_aici.protocol import Conversation
from vllm_aici.wrapping import wrap

_KEY = "aici_conversation"
# The stored turns that a response goes on from. vLLM renders a request and then makes its
# parameters in one task, and only the first is told of them.
_history: ContextVar[tuple[list[Any], list[Any]]] = ContextVar("aici_history", default=([], []))


def install() -> None:
    wrap(OnlineRenderer, "render_responses", _note_history)
    wrap(OnlineRenderer, "render_chat", _keep_content)


def attach(request: Any, params: SamplingParams) -> SamplingParams:
    if isinstance(request, ChatCompletionRequest):
        conversation = pack_conversation(
            request.messages, request.tools, request.tools and request.tool_choice
        )
    elif isinstance(request, ResponsesRequest):
        conversation = _of_response(request)
    else:
        return params
    params.extra_args = {**(params.extra_args or {}), _KEY: msgspec.msgpack.encode(conversation)}
    return params


def detach(extra_args: dict[str, Any]) -> Conversation | None:
    """Take it out again. No client can put bytes there."""
    if type(extra_args.get(_KEY)) is not bytes:
        return None
    return msgspec.msgpack.decode(extra_args.pop(_KEY), type=Conversation)


def _keep_content(render: Any, renderer: Any, request: Any, **kwargs: Any) -> Any:
    """Pydantic may hand over a message's parts as an iterator, which rendering would use up."""
    for message in request.messages:
        if isinstance(message, dict) and isinstance(message.get("content"), Iterator):
            message["content"] = list(message["content"])
    return render(renderer, request, **kwargs)


def _note_history(render: Any, renderer: Any, request: Any, **kwargs: Any) -> Any:
    # Those of gpt-oss are in Harmony's form, which nothing turns into that of chat completions.
    messages = [each for each in kwargs.get("previous_messages") or () if isinstance(each, dict)]
    _history.set((messages, list(kwargs.get("previous_response_outputs") or ())))
    return render(renderer, request, **kwargs)


def _of_response(request: ResponsesRequest) -> Conversation:
    earlier, outputs = _history.get()
    try:
        messages = construct_input_messages(
            request_instructions=request.instructions,
            request_input=request.input,
            prev_msg=earlier,
            prev_response_output=outputs,
        )
    except (ValueError, TypeError, VLLMClientError):  # an item that only gpt-oss can be given
        messages = []
    tools = construct_tool_dicts(request.tools, request.tool_choice) or []
    # vLLM shows the model a custom tool as a function of one string, which has lost its grammar.
    custom = {tool.name: tool for tool in request.tools if tool.type == "custom"}
    tools = [tool for tool in tools if tool["function"]["name"] not in custom]
    for tool in custom.values():
        fields = tool.model_dump(exclude_none=True, exclude={"type"})
        tools.append({"type": "custom", "custom": fields})
    choice = request.tool_choice
    if name := getattr(choice, "name", None):
        choice = {"type": choice.type, choice.type: {"name": name}}
    return pack_conversation(messages, tools, choice if tools else None)

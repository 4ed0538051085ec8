"""The bodies that OpenAI's routes take. A field that would have no effect here is refused."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from vllm_aici.api.service import RunRequest
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Token
from vllm_aici.registry.stacks import FIELDS

MAX_CHOICES = 128

# These ask for nothing. Client libraries send them as a matter of course.
_LABELS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
)
# So do these fields, at these values. The rest of what they could ask is not offered here.
_NO_OPS: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1, 1.0),
    "logprobs": (False,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
}
_CHAT_NO_OPS = {**_NO_OPS, "add_generation_prompt": (True,), "add_special_tokens": (False,)}
_COMPLETION_NO_OPS = {**_NO_OPS, "add_special_tokens": (True,), "tool_choice": ("none", "auto")}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class OpenAIRequest(RunRequest):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    parallel_tool_calls: bool = True
    return_token_ids: bool = False
    stop_token_ids: list[Token] = field(default_factory=list)
    stream_options: StreamOptions | None = None
    tool_choice: str | dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] = field(default_factory=dict)


_KNOWN = set(OpenAIRequest.__struct_fields__) - {*FIELDS, "logprobs", "spell_tokens"}


def parse(fields: dict[str, Any], chat: bool) -> tuple[OpenAIRequest, list[str | list[int] | None]]:
    """The request and its prompts. A chat has one, which is `None`."""
    fields = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _LABELS and not _is_no_op(name, value, chat)
    }
    for name in sorted(
        fields.keys() - (_KNOWN - ({"prompt"} if chat else {"messages", "tools", "tool_choice"}))
    ):
        if name in FIELDS:
            raise Refusal(f"{name} belongs inside vllm_xargs")
        raise Refusal(f"on llama.cpp this route does not support {name[:80]!r}")
    if (needed := "messages" if chat else "prompt") not in fields:
        raise Refusal(f"the request has no {needed}")
    prompts = [None] if chat else _prompts(fields.pop("prompt"))
    if fields.get("stop") == "":
        del fields["stop"]
    try:
        # OpenAI's own defaults.
        defaults = {"temperature": 1.0} if chat else {"temperature": 1.0, "max_tokens": 16}
        body = msgspec.convert(defaults | fields, OpenAIRequest)
    except msgspec.ValidationError as error:
        raise Refusal(f"bad request: {error}") from None
    if unknown := body.vllm_xargs.keys() - FIELDS:
        raise Refusal(f"on llama.cpp vllm_xargs does not support {min(unknown)[:80]!r}")
    if body.stream_options and body.stream_options.include_obfuscation:
        raise Refusal("on llama.cpp stream_options does not support 'include_obfuscation'")
    if body.n * len(prompts) > MAX_CHOICES:
        raise Refusal(f"a request may ask for {MAX_CHOICES} choices in all")
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    return body, list(prompts)


def _is_no_op(name: str, value: Any, chat: bool) -> bool:
    no_ops = (_CHAT_NO_OPS if chat else _COMPLETION_NO_OPS).get(name, ())
    # By type too: `logprobs: 0` asks for something, and equals False.
    return any(type(value) is type(no_op) and value == no_op for no_op in no_ops)


def _prompts(value: Any) -> list[Any]:
    if value == []:
        raise Refusal("prompt is an empty list; give at least one prompt or token id")
    several = isinstance(value, list) and not isinstance(value[0], int)
    try:
        return msgspec.convert(value if several else [value], list[str | list[Token]])
    except msgspec.ValidationError:
        raise Refusal("prompt must be text, a list of token ids, or a list of either") from None

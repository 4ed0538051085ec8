"""The bodies that OpenAI's routes take. A field that would have no effect here is refused."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from vllm_aici.api.service import RunRequest
from vllm_aici.core.events import Penalties
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Token
from vllm_aici.registry.stacks import FIELDS

MAX_CHOICES = 128
Penalty = Annotated[float, Meta(ge=-2, le=2)]

# These ask for nothing. Client libraries send them as a matter of course.
_LABELS = "user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"
_DEFAULTS = {
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "store": False,
    "tool_choice": "none",
    "tools": [],
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class OpenAIRequest(RunRequest):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = field(default_factory=dict)
    stop_token_ids: list[Token] = field(default_factory=list)
    stream_options: StreamOptions | None = None
    vllm_xargs: dict[str, Any] = field(default_factory=dict)

    def penalties(self, vocab_size: int) -> Penalties | None:
        for key in self.logit_bias:
            if not (key.isdecimal() and len(key) < 10 and int(key) < vocab_size):
                raise Refusal(f"logit_bias: {key[:80]!r} is not a token id below {vocab_size}")
        bias = {int(key): value for key, value in self.logit_bias.items()}
        asked = Penalties(
            self.presence_penalty, self.frequency_penalty, self.repetition_penalty, bias
        )
        return None if asked == Penalties() else asked


_KNOWN = set(OpenAIRequest.__struct_fields__) - {*FIELDS, "logprobs", "spell_tokens"}


def parse(fields: dict[str, Any], chat: bool) -> tuple[OpenAIRequest, list[str | list[int] | None]]:
    """The request and its prompts. A chat has one, which is `None`."""
    fields = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _LABELS and not _is_default(name, value)
    }
    for name in sorted(fields.keys() - (_KNOWN - {"prompt" if chat else "messages"})):
        if name in FIELDS:
            raise Refusal(f"{name} belongs inside vllm_xargs")
        hint = "; use the controller named tools" if name in ("tools", "tool_choice") else ""
        raise Refusal(f"on llama.cpp this route does not support {name[:80]!r}{hint}")
    if (needed := "messages" if chat else "prompt") not in fields:
        raise Refusal(f"the request has no {needed}")
    prompts = [None] if chat else _prompts(fields.pop("prompt"))
    try:
        # OpenAI's own defaults.
        defaults = {"temperature": 1.0} if chat else {"temperature": 1.0, "max_tokens": 16}
        body = msgspec.convert(defaults | fields, OpenAIRequest)
    except msgspec.ValidationError as error:
        raise Refusal(f"bad request: {error}") from None
    if unknown := body.vllm_xargs.keys() - FIELDS:
        raise Refusal(f"on llama.cpp vllm_xargs does not support {min(unknown)[:80]!r}")
    if body.n * len(prompts) > MAX_CHOICES:
        raise Refusal(f"a request may ask for {MAX_CHOICES} choices in all")
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    return body, list(prompts)


def _is_default(name: str, value: Any) -> bool:
    # By type too: `logprobs: 0` asks for something, and equals False.
    return type(value) is type(_DEFAULTS.get(name)) and value == _DEFAULTS[name]


def _prompts(value: Any) -> list[Any]:
    several = isinstance(value, list) and value and not isinstance(value[0], int)
    try:
        return msgspec.convert(value if several else [value], list[str | list[Token]])
    except msgspec.ValidationError:
        raise Refusal("prompt must be text, a list of token ids, or a list of either") from None

"""Tool calls: what a request asks for, and taking them out of a reply's text."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from vllm_aici.backends.llamacpp.requests import OpenAIRequest
from vllm_aici.errors import Refusal
from vllm_aici.generation import replies
from vllm_aici.protocol import Format
from vllm_aici.registry.stacks import Item
from vllm_aici.vocabulary import Reasoning, TokenizerSpec, Vocabulary

_THINKING = Reasoning("<think>", "</think>", "optional")


def with_parsers(spec: TokenizerSpec, tool_parser: str) -> TokenizerSpec:
    """Add the formats of calls and of thinking, by default as the chat template shows them."""
    replies.check_parser(tool_parser or None)
    template = spec.tool_chat_template or spec.chat_template or ""
    reasoning = _THINKING if _THINKING.open in template else None
    return replace(
        spec, tool_parser=tool_parser or replies.parser_for(template), reasoning=reasoning
    )


def required_format(vocabulary: Vocabulary, body: OpenAIRequest) -> Format | None:
    """The grammar of a reply that must be a call. It refuses tools that cannot be served."""
    tools = body.tools or []
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(), **rest}}:
                if not isinstance(rest.get("parameters") or {}, dict):
                    raise Refusal("a function's parameters must be a JSON Schema")
            case _:
                raise Refusal("each of tools needs the type function, and function.name")
    if tools and body.tool_choice != "none" and not vocabulary.spec.tool_parser:
        raise Refusal("this model's format of tool calls is not known; see --tool-call-parser")
    match body.tool_choice:
        case "none" | "auto" | None:
            return None
        case {"type": "function", "function": {"name": name}}:
            tools = [tool for tool in tools if tool["function"]["name"] == name]
        case other if other != "required":
            raise Refusal("tool_choice must be none, auto, required or a function")
    if not tools:
        raise Refusal("tool_choice asks for a call, but tools has no such function")
    try:
        return Format("structural_tag", replies.required_call(vocabulary, tools), "tool_choice")
    except RuntimeError as error:
        raise Refusal(str(error)) from None


def guards(body: OpenAIRequest) -> list[Item]:
    """What holds the calls of strict tools to their schemas, where the model may also not call."""
    is_strict = any(tool["function"].get("strict") for tool in body.tools or ())
    return [Item("valid-calls", "{}")] if is_strict and body.tool_choice in ("auto", None) else []


class CallSplitter:
    """Thinking stays in the text, and so does a call that is cut short or cannot be read."""

    def __init__(self, vocabulary: Vocabulary, body: OpenAIRequest, prompt: Sequence[int]) -> None:
        thinks = vocabulary.spell(prompt[-4:]).rstrip().endswith(_THINKING.open)
        self.count = 0
        self._reader = replies.ReplyReader(vocabulary, thinks, lambda: body.tools or ())
        self._is_parallel = body.parallel_tool_calls
        self._taken = 0  # bytes

    def take(self, tokens: Sequence[int], is_last: bool, is_cut: bool) -> tuple[bytes, list[Any]]:
        """The text and the calls, in OpenAI's form, that these tokens settle."""
        reader, text, calls = self._reader, bytearray(), []
        closed = reader.extend(tokens) + (reader.finish() if is_last and not is_cut else [])
        for part in closed:
            if part.call and part.call.name and part.call.arguments is not None:
                calls += [self._call(part.call)] if self._is_parallel or not self.count else []
            else:
                text += reader.spelled[max(self._taken, part.start) : part.end]
            self._taken = max(self._taken, part.end)
        end = len(reader.spelled) if is_last else reader.held_from
        text += reader.spelled[max(self._taken, reader.open_from) : end]
        self._taken = max(self._taken, end)
        return bytes(text), calls

    def _call(self, call: replies.Call) -> dict[str, Any]:
        # Mistral's templates take no other id than nine letters and digits.
        head = {"index": self.count, "id": uuid.uuid4().hex[:9], "type": "function"}
        self.count += 1
        arguments = json.dumps(call.arguments, ensure_ascii=False).encode(errors="backslashreplace")
        return {**head, "function": {"name": call.name, "arguments": arguments.decode()}}

"""Packs a request's chat for the controllers that may ask for it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from vllm_aici.protocol import Conversation

_MEDIA = frozenset(
    (
        *("image", "image_url", "image_pil", "image_embeds", "input_image", "file", "input_file"),
        *("audio", "audio_url", "audio_embeds", "input_audio", "video", "video_url"),
    )
)


def pack_conversation(
    messages: Iterable[Any] | None, tools: Iterable[Any] | None = None, tool_choice: Any = None
) -> Conversation:
    """As in chat completions, `tool_choice` is "auto" by default where there are tools."""
    tools = list(tools or ())
    choice = tool_choice or ("auto" if tools else None)
    fields = [*map(_without_media, messages or ())], tools, choice
    return Conversation(*map(_encode, fields))


def _without_media(message: Any) -> Any:
    """A controller cannot look at a picture, and its bytes would dwarf the text."""
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
        return message
    return {**message, "content": [_type_of_media(part) or part for part in message["content"]]}


def _type_of_media(part: Any) -> dict[str, str] | None:
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or next((key for key in part if key in _MEDIA), None)
    return {"type": kind} if isinstance(kind, str) and kind in _MEDIA else None


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_plain)
    except UnicodeEncodeError:  # a lone surrogate, which JSON can escape but UTF-8 cannot spell
        return json.dumps(value, default=_plain).encode()


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    return list(value) if isinstance(value, Iterable) else None

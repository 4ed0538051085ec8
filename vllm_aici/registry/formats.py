"""OpenAI's `response_format` and `prediction`: the grammar of a reply, and a guess at its text."""

from typing import Any, Literal

import msgspec

from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Format
from vllm_aici.registry.registry import as_text


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["content"]
    content: str | list[_Part]


def predicted_text(asked: Any) -> bytes:
    if asked is None:
        return b""
    try:
        content = msgspec.convert(asked, _Prediction).content
        text = (content if isinstance(content, str) else "".join(p.text for p in content)).encode()
    except ValueError as error:
        shape = '{"type": "content", "content": TEXT}'
        raise Refusal(f"prediction must be {shape}: {str(error)[:200]}") from None
    if len(text) > MAX_PROGRAM_BYTES:
        raise Refusal(f"prediction is larger than {MAX_PROGRAM_BYTES // MIB} MiB")
    return text


def reply_format(asked: Any) -> Format | None:
    match asked:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Format("json", '{"type": "object"}')
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return Format("json", as_text(schema))
        case {"type": "structural_tag"}:
            return Format("structural_tag", as_text(asked))
    raise Refusal(
        "response_format must have the type text, json_object or structural_tag, "
        "or the type json_schema and json_schema.schema"
    )

"""OpenAI's `response_format` and `prediction`: the grammar of a reply, and a guess at its text."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Format
from vllm_aici.registry.registry import as_text

# These change nothing in a format, which is always enforced.
_LABELS = "name", "description", "strict"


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
        case None:
            return None
        case {"type": "text"}:
            _check_keys(asked)
            return None
        case {"type": "json_object"}:
            _check_keys(asked, "schema")  # llama.cpp's spelling
            if (schema := asked.get("schema")) in (None, {}):
                return Format("json", '{"type": "object"}')
            if not isinstance(schema, dict | bool):
                raise Refusal(f"response_format.schema must be an object, not {schema!r:.80}")
            return Format("json", as_text(schema))
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            _check_keys(asked, "json_schema")
            _check_keys(asked["json_schema"], "schema", place="response_format.json_schema")
            return Format("json", as_text(schema))
        case {"type": "structural_tag"}:
            _check_keys(asked, "format", "structures", "triggers")
            return Format("structural_tag", as_text(asked))
    raise Refusal(
        "response_format must have the type text, json_object or structural_tag, "
        "or the type json_schema and json_schema.schema"
    )


def _check_keys(given: Mapping[str, Any], *known: str, place: str = "") -> None:
    """`place` names an object within the format."""
    if not place:
        place, known = f"a response_format of type {given['type']}", ("type", *known)
    for key, value in given.items():
        if value is not None and key not in (*known, *_LABELS):
            raise Refusal(f"{place} does not take {key!r:.80}")

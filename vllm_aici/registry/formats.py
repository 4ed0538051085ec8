"""OpenAI's `response_format`, as the grammar of a reply."""

from typing import Any

from vllm_aici.errors import Refusal
from vllm_aici.protocol import Format
from vllm_aici.registry.registry import as_text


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

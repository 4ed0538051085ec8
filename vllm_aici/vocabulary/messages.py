"""Chat messages, from OpenAI's form to the one in which vLLM hands them to a template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import nodes

# The kinds of part that are text, and the field that holds it.
_TEXT_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}
# A message with one of these needs no content.
_SAYING = "tool_calls", "function_call", "refusal", "reasoning", "reasoning_content", "tools"
_LABELS = "role", "name", "tool_call_id"


def loops_over_content(template: nodes.Template) -> bool:
    """Whether the template reads a message's content as a list of parts, rather than as a text."""
    loops = list(template.find_all(nodes.For))
    if any(_source(loop.iter) == "content" for loop in loops):
        return True
    for macro in template.find_all(nodes.Macro):
        looped = {_source(loop.iter) for loop in macro.find_all(nodes.For)}
        for call in template.find_all(nodes.Call):
            if _source(call.node) == macro.name:
                given = dict(zip((arg.name for arg in macro.args), call.args, strict=False))
                given |= {keyword.key: keyword.value for keyword in call.kwargs}
                if any(_source(given[name]) == "content" for name in looped & given.keys()):
                    return True
    return False


def _source(node: nodes.Node | None) -> Any:
    """The name of the variable or field that an expression filters, slices or simply is."""
    match node:
        case nodes.Name(name=name) | nodes.Getattr(attr=name):
            return name
        case nodes.Getitem(arg=nodes.Const(value=name)):
            return name
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _source(inner)
    return None


def for_template(
    messages: Sequence[Mapping[str, Any]], as_parts: bool, knows_developer: bool
) -> list[dict[str, Any]]:
    """Raises `ValueError` for content that is missing or not text."""
    converted = [{**message, "content": _texts(message)} for message in messages]
    if not knows_developer and any(message["role"] == "developer" for message in converted):
        converted = _with_one_system_message(converted)
    for message in converted:
        texts = message["content"]
        if as_parts and message["role"] != "tool":
            message["content"] = [{"type": "text", "text": text} for text in texts]
        else:
            message["content"] = "\n".join(texts if as_parts else filter(None, texts))
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = list(map(_call, calls))
        thought = message.pop("reasoning", None) or message.pop("reasoning_content", None)
        if thought is not None:
            message["reasoning"] = message["reasoning_content"] = thought
    return converted


def _texts(message: Mapping[str, Any]) -> list[str]:
    if "content" not in message and not any(map(message.get, _SAYING)):
        _check_is_meant_empty(message)
    content = message.get("content")
    if not content and message.get("refusal"):
        content = message["refusal"]
    if content is None:
        return []
    return list(map(_text, content if isinstance(content, list | tuple) else [content]))


def _check_is_meant_empty(message: Mapping[str, Any]) -> None:
    """Clients leave out a null, which is the content of an empty reply or result."""
    others = [key for key, value in message.items() if value and key not in _LABELS]
    if others or message["role"] not in ("assistant", "tool"):
        hint = f"; it has {others[0]!r:.80}" if others else ""
        raise ValueError(f"a message of role {message['role']!r:.80} has no 'content'{hint}")


def _text(part: Any) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind not in _TEXT_FIELDS:
            raise ValueError(f"a message's content must be text, not a part of type {kind!r}")
        part = part.get(_TEXT_FIELDS[kind])
    if not isinstance(part, str):
        raise ValueError(f"a message's content must be text, not {type(part).__name__}")
    return part


def _with_one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What the developer and the system say goes first, where every template takes it."""
    orders = [m for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    if len(orders) == 1 and orders[0] is messages[0]:
        return [{**orders[0], "role": "system"}, *others]
    texts = ("\n".join(message["content"]) for message in orders)
    return [{"role": "system", "content": ["\n\n".join(filter(None, texts))]}, *others]


def _call(call: Any) -> Any:
    """Templates expect arguments as an object. An empty one stands in for any that are not."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        return call
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    arguments = arguments if isinstance(arguments, Mapping) else {}
    return {**call, "function": {**function, "arguments": arguments}}

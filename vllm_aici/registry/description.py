"""What a controller says about itself: its docstring, and the fields of its argument."""

from typing import Any

import msgspec
from msgspec import Struct

_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
}


class Field(Struct):
    name: str  # nested ones as in `tools[].name`
    type: str  # in words
    required: bool
    default: str | None  # as JSON
    help: str


class Description(Struct):
    language: str
    help: str = ""
    fields: list[Field] = []
    schema: dict[str, Any] | None = None  # the argument's JSON Schema, if it has a type


def describe_argument(argument_type: Any) -> tuple[list[Field], dict[str, Any]]:
    schema = msgspec.json.schema(argument_type)
    definitions = schema.get("$defs", {})
    _add_made_defaults(argument_type, _follow(schema, definitions))
    return _fields(schema, definitions, "", frozenset()), schema


def _add_made_defaults(argument_type: Any, schema: dict[str, Any]) -> None:
    """msgspec's schema lacks the defaults that a factory makes."""
    for field in getattr(msgspec.inspect.type_info(argument_type), "fields", ()):
        if field.default_factory is not msgspec.NODEFAULT and "properties" in schema:
            default = msgspec.to_builtins(field.default_factory())
            schema["properties"][field.encode_name]["default"] = default


def _follow(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    return definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _fields(
    schema: dict[str, Any], definitions: dict[str, Any], path: str, seen: frozenset[str]
) -> list[Field]:
    if reference := schema.get("$ref"):
        if reference in seen:
            return []
        return _fields(_follow(schema, definitions), definitions, path, seen | {reference})
    found = []
    for choice in schema.get("anyOf", ()):
        found += _fields(choice, definitions, path, seen)
    if items := schema.get("items"):
        found += _fields(items, definitions, f"{path}[]", seen)
    for key, value in schema.get("properties", {}).items():
        name = f"{path}.{key}" if path else key
        default = _json(value["default"]) if "default" in value else None
        required = key in schema.get("required", ())
        found.append(Field(name, _words(value, definitions), required, default, _help(value)))
        found += _fields(value, definitions, name, seen)
    return found


def _help(schema: dict[str, Any]) -> str:
    # `Annotated[X, Meta(...)] | None` leaves it on the member.
    places = schema, *schema.get("anyOf", ())
    return next((place["description"] for place in places if "description" in place), "")


def _words(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    schema = _follow(schema, definitions)
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(_words(one, definitions) for one in schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(_json, schema["enum"]))
    if items := schema.get("items"):
        inner = _words(items, definitions)
        return f"list of ({inner})" if " or " in inner else f"list of {inner}"
    kind = schema.get("type", "any JSON").replace("array", "list")
    bounds = [words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema]
    return f"{kind} ({', '.join(bounds)})" if bounds else kind


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()

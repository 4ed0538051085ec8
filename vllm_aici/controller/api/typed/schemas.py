"""The JSON Schema to generate a type from, where Pydantic's own would lose or refuse a value."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_aici.generation.schema.dialects import QUOTE
from vllm_aici.generation.schema.scanner import values
from vllm_aici.generation.schema.strings import DATE, LOCAL_TIME, ZONE

if TYPE_CHECKING:
    import pydantic

_DECIMAL = "x-decimal"


def schema_of(adapter: "pydantic.TypeAdapter[Any]", source: str | None) -> dict[str, Any]:
    """`source` is the text that its `Quote` fields quote."""
    return _with_source(adapter.json_schema(schema_generator=_generator()), source)


@cache
def _generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema  # most controllers do without Pydantic

    class Generator(GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> dict[str, Any]:
            return _zoned(f"{DATE}[Tt]{LOCAL_TIME}", schema) or super().datetime_schema(schema)

        def time_schema(self, schema: Any) -> dict[str, Any]:
            return _zoned(LOCAL_TIME, schema) or super().time_schema(schema)

        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            made = super().decimal_schema(schema)
            for option in made.get("anyOf", [made]):
                option[_DECIMAL] = True
            return made

    return Generator


def _zoned(local: str, schema: Any) -> dict[str, Any] | None:
    """JSON Schema's formats demand a time zone, which a type may forbid or leave open."""
    zone = {None: f"{ZONE}?", "naive": ""}.get(schema.get("tz_constraint"))
    return None if zone is None else {"type": "string", "pattern": f"^{local}{zone}$"}


def _with_source(schema: Any, source: str | None) -> Any:
    if not isinstance(schema, dict):
        return schema
    done = dict(schema)
    for key, part in schema.items():
        if key in ("properties", "patternProperties", "$defs"):
            done[key] = {name: _with_source(each, source) for name, each in part.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            done[key] = [_with_source(each, source) for each in part]
        elif key in ("items", "additionalProperties", "propertyNames"):
            done[key] = _with_source(part, source)
    if done.get(QUOTE) is True:
        if not source:
            raise ValueError("a Quote() field needs text to quote: gen(..., source=text)")
        done[QUOTE] = source
    return done


def with_exact_decimals(text: bytes, schema: dict[str, Any]) -> bytes:
    """`text` with each `Decimal` in quotes. Pydantic reads a bare number as a float first."""
    if _DECIMAL not in repr(schema):
        return text
    pieces, done = [], 0
    for value in values(text):
        if value.is_bare and text[value.start] not in b"tfn":
            options = list(_options([schema], schema))
            for step in value.path:
                options = list(_options((_child(option, step) for option in options), schema))
            rivals = [o for o in options if o.get("type") not in ("null", "array", "object")]
            if rivals and all(_DECIMAL in option for option in rivals):
                pieces += [text[done : value.start], text[value.start : value.end]]
                done = value.end
    return b'"'.join([*pieces, text[done:]])


def _options(schemas: Iterable[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schemas that a value under one of these may have."""
    waiting, seen = list(schemas), set()
    for schema in waiting:
        if schema is False or id(schema) in seen:
            continue
        seen.add(id(schema))
        if schema is True:
            yield {}
        elif "$ref" in schema:
            waiting.append(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], True))
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            waiting += union
        else:
            yield schema


def _child(schema: dict[str, Any], step: str | int) -> Any:
    if schema.get("type") not in (None, "array" if isinstance(step, int) else "object"):
        return False
    if isinstance(step, int):
        prefix = schema.get("prefixItems", ())
        return prefix[step] if step < len(prefix) else schema.get("items", True)
    if step in schema.get("properties", ()):
        return schema["properties"][step]
    if patterns := schema.get("patternProperties"):
        return {"anyOf": list(patterns.values())}
    return schema.get("additionalProperties", "properties" not in schema)

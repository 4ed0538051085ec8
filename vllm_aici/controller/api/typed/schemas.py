"""The JSON Schema to generate a type from, and the way back from its JSON to Pydantic's."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_aici.controller.api.typed.quotes import SPAN, Sources
from vllm_aici.generation.schema.dialects import QUOTE
from vllm_aici.generation.schema.scanner import Path, Value, values
from vllm_aici.generation.schema.strings import DATE, LOCAL_TIME, ZONE

if TYPE_CHECKING:
    import pydantic

_DECIMAL, _QUOTED = "x-decimal", "x-quoted"  # marks for `Rewriter`
_SOURCES = "x-sources"
_NUMBER = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def schema_of(adapter: "pydantic.TypeAdapter[Any]", sources: Sources) -> dict[str, Any]:
    schema = adapter.json_schema(schema_generator=_generator())
    schema = _with_sources(schema, sources, schema, False)
    if _SOURCES in repr(schema):  # once, however many fields quote them
        schema.setdefault("$defs", {})[_SOURCES] = {QUOTE: sources.offered}
    return schema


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
                if option.get("type") == "string" and not schema.get("allow_inf_nan"):
                    option["pattern"] = _NUMBER
            return made

    return Generator


def _zoned(local: str, schema: Any) -> dict[str, Any] | None:
    """JSON Schema's formats demand a time zone, which a type may forbid or leave open."""
    zone = {None: f"{ZONE}?", "naive": ""}.get(schema.get("tz_constraint"))
    return None if zone is None else {"type": "string", "pattern": f"^{local}{zone}$"}


def _with_sources(schema: Any, sources: Sources, root: dict[str, Any], may_lack: bool) -> Any:
    """With `may_lack`, null can stand in the place of `schema`.

    Such a quote is written freely, and becomes null if the sources lack it. Under a mask, a model
    that had begun a string would have to go on with some other span.
    """
    if not isinstance(schema, dict):
        return schema
    if SPAN in schema or ("$ref" in schema and SPAN in _target(schema, root)):
        schema = {"type": "string", QUOTE: True, SPAN: True}
    done = dict(schema)
    for key, part in schema.items():
        if key in ("properties", "patternProperties", "$defs"):
            used = {k: each for k, each in part.items() if key != "$defs" or SPAN not in each}
            done[key] = {k: _with_sources(each, sources, root, False) for k, each in used.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            has_null = key == "anyOf" and {"type": "null"} in part
            done[key] = [_with_sources(each, sources, root, has_null) for each in part]
        elif key in ("items", "additionalProperties"):
            done[key] = _with_sources(part, sources, root, False)
        elif key == "propertyNames" and isinstance(part, dict) and part.get(QUOTE) is True:
            done[key] = part | {QUOTE: sources.texts}
    if done.pop(QUOTE, None) is True:
        if not (sources.texts or (may_lack and sources.are_given)):
            cause = "the source is empty" if sources.are_given else "gen(..., source=text)"
            raise ValueError(f"a Quote() or Span field needs text to quote: {cause}")
        done[_QUOTED] = True
        if not may_lack:
            done["allOf"] = [*done.get("allOf", ()), {"$ref": f"#/$defs/{_SOURCES}"}]
    elif QUOTE in schema:
        done[QUOTE] = schema[QUOTE]
    return done


class Rewriter:
    """Makes what the model wrote into what Pydantic is to read.

    A quote becomes the source's own text, a `Span`, or null.
    """

    def __init__(self, schema: dict[str, Any], sources: Sources) -> None:
        self._schema = schema
        self._sources = sources
        self._edits: list[tuple[Value, bytes]] = []

    def read(self, value: Value, text: bytes | bytearray) -> None:
        """`value` has just closed."""
        if not self._sources.are_given or text[value.start] != ord('"'):
            return
        options = _options_at(value.path, self._schema)
        strings = [option for option in options if option.get("type") in (None, "string")]
        if not strings or not all(_QUOTED in option for option in strings):
            return
        span = self._sources.find(json.loads(text[value.start : value.end]))
        found = span and (asdict(span) if all(SPAN in each for each in strings) else span.text)
        self._edits.append((value, json.dumps(found).encode()))

    def rewind(self, length: int) -> None:
        while self._edits and self._edits[-1][0].known_at > length:
            self._edits.pop()

    def edited(self, text: bytes | bytearray, exact_decimals: bool = False) -> bytes:
        """With `exact_decimals`, `text` is a whole document, and each `Decimal` gets quotes.

        Pydantic reads a bare number as a float first, which loses digits.
        """
        edits = [*self._edits, *self._decimals(text)] if exact_decimals else self._edits
        pieces, done = [], 0
        for value, new in sorted(edits, key=lambda edit: edit[0].start):
            pieces += [text[done : value.start], new]
            done = value.end
        return b"".join([*pieces, text[done:]])

    def _decimals(self, text: bytes | bytearray) -> Iterator[tuple[Value, bytes]]:
        for value in values(text) if _DECIMAL in repr(self._schema) else ():
            if value.is_bare and text[value.start] not in b"tfn":
                options = _options_at(value.path, self._schema)
                rivals = [o for o in options if o.get("type") not in ("null", "array", "object")]
                if rivals and all(_DECIMAL in option for option in rivals):
                    yield value, b'"%s"' % text[value.start : value.end]


def _options_at(path: Path, root: dict[str, Any]) -> list[dict[str, Any]]:
    options = list(_options([root], root))
    for step in path:
        options = list(_options((_child(option, step) for option in options), root))
    return options


def _target(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    return root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})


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
            waiting.append(_target(schema, root))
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

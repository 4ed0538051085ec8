"""Vetting a JSON Schema, so that it is enforced in full or refused by name."""

import json
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 100  # of the schema's own arrays and objects

_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ASSERTIONS = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("multipleOf", *_BOUNDS),
}
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
    *("example", "discriminator"),  # OpenAPI's, and so Pydantic's
}
_KNOWN = _HOLDS_SCHEMAS | _HOLDS_NAMED_SCHEMAS | _ASSERTIONS | _ANNOTATIONS

# llguidance repeats a whitespace pattern without limit, so the separators carry the spaces.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# A string must have one spelling only, or a freely chosen key like "\u0061" could replace the value
# of the declared property "a". llguidance's option covers values alone; the grammar covers keys.
PLAIN_ESCAPES = r'start: /([^\\]|\\[nrbtf"\\]|\\u00(0[0-7bef]|1[0-9a-f]))*/'
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}

# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53


def prepare(schema: Mapping[str, Any] | bool | str) -> dict[str, Any]:
    """`schema` as llguidance should get it. Raises `RuntimeError` for what it cannot enforce."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        root = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise _too_deep() from None
    except (TypeError, ValueError) as error:
        raise _bad(f"it is not JSON: {error}") from None
    _check_depth(root, 0)
    _check(root, "#")
    if root is False:
        raise _bad("no value is valid under `false`")
    return {**({} if root is True else root), "x-guidance": _LAYOUT | _ESCAPES}


def _check(schema: Any, path: str) -> None:
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise _bad(f"{path} must be an object or a boolean")
    for keyword, value in schema.items():
        here = f"{path}/{keyword}"
        if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            for name, child in value.items():
                _check(child, f"{here}/{name}")
        elif keyword in _HOLDS_SCHEMAS and isinstance(value, list):
            for position, child in enumerate(value):
                _check(child, f"{here}/{position}")
        elif keyword in _HOLDS_SCHEMAS:
            _check(value, here)
        elif keyword in ("const", "enum") and _holds_inexact(value):
            raise _bad(f"{keyword!r} at {path} holds an integer beyond 2**53")
        elif keyword in _BOUNDS and _holds_inexact(value) and isinstance(value, int):
            if (value > 0) != keyword.lower().endswith("maximum"):
                raise _bad(f"{keyword!r} at {path} leaves only numbers beyond 2**53")
            schema[keyword] = _LARGEST_EXACT if value > 0 else -_LARGEST_EXACT
        elif keyword not in _KNOWN and (keyword == "x-guidance" or not keyword.startswith("x-")):
            raise _bad(f"the keyword {keyword!r} at {path} is not supported")

    # A grammar cannot keep freely chosen keys distinct, and a repeated key counts once.
    least, required = schema.get("minProperties"), schema.get("required", [])
    if isinstance(least, int | float) and isinstance(required, list) and least > len(required) + 1:
        raise _bad(f"'minProperties' at {path} may exceed the required properties by 1 at most")


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT


def _check_depth(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise _too_deep()
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def _too_deep() -> RuntimeError:
    return _bad(f"it is nested deeper than the limit of {MAX_DEPTH}")


def _bad(cause: str) -> RuntimeError:
    return RuntimeError(f"bad JSON Schema: {cause}")

"""JSON Schema, enforced by a grammar where one can say it, and otherwise by a check.

`dialects` respells a schema in one draft, `branches` multiplies out its logic, `compiler` writes
the grammar, and `check` validates each value that the grammar is unsure of, as it closes.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jsonschema_rs
import msgspec

from vllm_aici import isolation
from vllm_aici.generation.regexes.terminals import needs_backtracking
from vllm_aici.generation.schema.check import SchemaCheck
from vllm_aici.generation.schema.compiler import LAYOUTS, Compiler
from vllm_aici.generation.schema.dialects import Document, bad_schema, too_deep
from vllm_aici.generation.schema.shapes import Shape

MAX_CHARS = 1 << 21


class Compiled(NamedTuple):
    lark: str
    warnings: list[str]
    root: Shape
    validator: jsonschema_rs.Validator
    has_free_keys: bool

    def check(self) -> SchemaCheck:
        return SchemaCheck(self.root, self.validator, self.has_free_keys)


def compile_schema(
    schema: Mapping[str, Any] | bool | str, whitespace: str = "flexible", extra_keys: bool = False
) -> Compiled:
    """Raises `RuntimeError` with the path and the cause."""
    if whitespace not in LAYOUTS:
        raise ValueError(f"bad whitespace {whitespace!r}: use one of {', '.join(LAYOUTS)}")
    if not isinstance(extra_keys, bool):
        raise TypeError(f"extra_keys must be a bool, not {type(extra_keys).__name__}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except RecursionError:
        raise too_deep() from None
    except (TypeError, ValueError) as error:
        raise bad_schema(f"it is not JSON: {error}") from None
    if len(text) > MAX_CHARS:
        raise bad_schema(f"it is longer than the limit of {MAX_CHARS} characters")
    try:
        return _compile(text, whitespace, extra_keys)
    except RecursionError:
        raise too_deep() from None


@isolation.salted_cache(32)
def _compile(text: str, whitespace: str, extra_keys: bool) -> Compiled:
    try:
        source = msgspec.json.decode(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise bad_schema(f"it is not JSON: {error}") from None
    document = Document(source)
    if any(map(needs_backtracking, document.patterns.values())):
        isolation.require_private()
    validator = document.validator(document.root)
    grammar = Compiler(document, whitespace, extra_keys)
    return Compiled(grammar.lark, document.warnings, grammar.root, validator, grammar.has_free_keys)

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
from vllm_aici.generation.schema.compiler import STYLES, Compiler, Style
from vllm_aici.generation.schema.dialects import Document, bad_schema, too_deep
from vllm_aici.generation.schema.examples import examples_of
from vllm_aici.generation.schema.shapes import Shape
from vllm_aici.text import RepeatedKey, check_keys, decode_text

MAX_CHARS = 1 << 21


class Compiled(NamedTuple):
    lark: str
    lark_with_decoys: str  # only for a generation that runs a `DecoyCheck`
    warnings: list[str]
    root: Shape
    validator: jsonschema_rs.Validator
    is_exact: bool  # whether all that the grammar allows is valid
    examples: bytes

    def check(self) -> SchemaCheck:
        return SchemaCheck(self.root, self.validator, self.is_exact)


def compile_schema(
    schema: Mapping[str, Any] | bool | str,
    whitespace: str | Style = "flexible",
    extra_keys: bool = False,
) -> Compiled:
    """Raises `RuntimeError` with the path and the cause."""
    style = STYLES.get(whitespace) if isinstance(whitespace, str) else whitespace
    if not isinstance(style, Style):
        raise ValueError(f"bad whitespace {whitespace!r}: use one of {', '.join(STYLES)}")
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
        return _compile(text, style, extra_keys)
    except RecursionError:
        raise too_deep() from None


@isolation.salted_cache(32)
def _compile(text: str, style: Style, extra_keys: bool) -> Compiled:
    try:
        check_keys(text := decode_text(text, "it"))
        source = msgspec.json.decode(text)
    except RepeatedKey as error:
        raise bad_schema(str(error)) from None
    except ValueError as error:
        raise bad_schema(f"it is not JSON: {error}") from None
    document = Document(source)
    if any(map(needs_backtracking, document.patterns.values())):
        isolation.require_private()
    validator = document.validator(document.root)
    grammar = Compiler(document, style, extra_keys)
    return Compiled(
        grammar.lark,
        grammar.lark_with_decoys,
        document.warnings,
        grammar.root,
        validator,
        not (grammar.root.is_checked or grammar.keys_may_repeat),
        examples_of(grammar.root),
    )

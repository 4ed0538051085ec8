"""The constraint for a request's own format: `response_format`, or a grammar for tool calls."""

import json
from typing import Any, Literal

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import Constraint, JsonConstraint, MatcherConstraint
from vllm_aici.generation.grammars import structural_tags
from vllm_aici.generation.matcher import regex_terminal
from vllm_aici.generation.schema import compile_schema
from vllm_aici.vocabulary import Vocabulary

# To write a reply; to judge one that a controller wrote; or to match the masks of vLLM's `guidance`
# back end, where forced text has one spelling in tokens and a schema's grammar is llguidance's.
Purpose = Literal["write", "judge", "match"]

_LAYOUTS: dict[str, dict[str, Any]] = {
    "flexible": {"whitespace_flexible": True},
    "compact": {"whitespace_flexible": False},
    "spaced": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
}
_UNCHECKED = "a tool's schema has keywords that no grammar can state, which were not enforced"


class _CheckedJson(MatcherConstraint):
    """llguidance's own grammar for a schema, which lets a few invalid values through."""

    def __init__(
        self, vocabulary: Vocabulary, source: str, plain: dict[str, Any], prefix: bytes, exact: bool
    ) -> None:
        super().__init__(vocabulary, "json", {"json_schema": plain}, prefix, True, exact)
        self._compiled = compile_schema(source, "flexible")
        self.warnings = self._compiled.warnings

    def _make_checks(self) -> list[Check]:
        return [self._compiled.check()]


def format_constraint(
    vocabulary: Vocabulary,
    kind: str,
    source: str,
    whitespace: bool | str,
    purpose: Purpose,
    *,
    prefix: bytes = b"",
) -> Constraint:
    exact = purpose == "match"
    # A model that a ban has cornered would write blank space without end.
    layout = "compact" if not whitespace else "spaced" if purpose == "write" else "flexible"
    if purpose == "judge":
        layout = "flexible"  # the server's choice of whitespace is for the model alone
    spacing = whitespace if isinstance(whitespace, str) else layout
    warnings: list[str] = []

    def json_rule(schema: Any) -> str:
        if plain := _for_llguidance(schema, spacing):
            return f"%json {json.dumps(plain)}"
        warnings[:] = [_UNCHECKED]
        return f"%lark {{\n{compile_schema(schema, layout).lark}\n}}"

    match kind:
        case "json":
            has_pattern = isinstance(whitespace, str)
            plain = (exact or has_pattern) and _for_llguidance(json.loads(source), spacing)
            if not plain:
                if has_pattern:
                    raise RuntimeError("this whitespace_pattern cannot be used with this schema")
                return JsonConstraint(vocabulary, source, layout, prefix=prefix)
            return _CheckedJson(vocabulary, source, plain, prefix, exact)
        case "regex":
            grammar = f"start: {regex_terminal(source)}"
        case "choice":
            if not (options := json.loads(source)):
                raise RuntimeError("bad choice: the list is empty")
            grammar = "start: " + " | ".join(json.dumps(o, ensure_ascii=False) for o in options)
        case "structural_tag":
            grammar = structural_tags.to_lark(vocabulary, source, json_rule)
        case _:
            try:
                grammar = any_to_lark(source)
            except Exception as error:  # its GBNF parser raises nothing narrower
                raise RuntimeError(f"bad grammar: {error}") from None
    constraint = MatcherConstraint(vocabulary, kind.replace("_", " "), grammar, prefix, True, exact)
    constraint.warnings = warnings
    return constraint


def _for_llguidance(schema: Any, spacing: str) -> dict[str, Any] | None:
    """`None` if llguidance cannot enforce it."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        return None
    schema = {**schema, "x-guidance": _LAYOUTS.get(spacing, {"whitespace_pattern": spacing})}
    failed, _ = LLMatcher.validate_grammar_with_warnings(
        json.dumps({"grammars": [{"json_schema": schema}]})
    )
    return None if failed else schema

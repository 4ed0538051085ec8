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
from vllm_aici.generation.schema.embedded import EmbeddedCheck
from vllm_aici.vocabulary import Vocabulary

# To write a reply; to judge one that a controller wrote; or to match the masks of vLLM's `guidance`
# back end, where forced text has one spelling in tokens and a schema's grammar is llguidance's.
Purpose = Literal["write", "judge", "match"]

_LAYOUTS: dict[str, dict[str, Any]] = {
    "flexible": {"whitespace_flexible": True},
    "compact": {"whitespace_flexible": False},
    "spaced": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
}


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


class _Tagged(MatcherConstraint):
    """A structural tag, each of whose JSON values is validated against its schema."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        source: str,
        layout: str,
        spacing: str,
        prefix: bytes,
        exact: bool,
    ) -> None:
        self._schemas: dict[str, Any] = {}
        self._needs_retries = False

        def json_rule(schema: Any) -> tuple[str, str]:
            name = f"json-{len(self._schemas)}"
            self._schemas[name] = schema
            if plain := _for_llguidance(schema, spacing):
                return f"%json {json.dumps(plain)}", name
            compiled = compile_schema(schema, layout)
            self._needs_retries |= compiled.root.is_checked
            # Two schemas may have one grammar, and each needs a rule of its own.
            return f"%lark {{\n// {name}\n{compiled.lark}\n}}", name

        grammar = structural_tags.to_lark(vocabulary, source, json_rule)
        super().__init__(vocabulary, "structural tag", grammar, prefix, True, exact)

    def _make_checks(self) -> list[Check]:
        return [EmbeddedCheck(self._matcher.captures, self._schemas, self._needs_retries)]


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
    # The server's choice of whitespace is for the model alone, as is the closing of objects.
    layout = "flexible" if whitespace or purpose == "judge" else "compact"
    spacing = whitespace if isinstance(whitespace, str) else layout
    match kind:
        case "json":
            has_pattern = isinstance(whitespace, str)
            plain = (exact or has_pattern) and _for_llguidance(json.loads(source), spacing)
            if not plain:
                if has_pattern:
                    raise RuntimeError("this whitespace_pattern cannot be used with this schema")
                return JsonConstraint(vocabulary, source, layout, purpose != "write", prefix=prefix)
            return _CheckedJson(vocabulary, source, plain, prefix, exact)
        case "regex":
            grammar = f"start: {regex_terminal(source)}"
        case "choice":
            if not (options := json.loads(source)):
                raise RuntimeError("bad choice: the list is empty")
            grammar = "start: " + " | ".join(json.dumps(o, ensure_ascii=False) for o in options)
        case "structural_tag":
            return _Tagged(vocabulary, source, layout, spacing, prefix, exact)
        case _:
            try:
                grammar = any_to_lark(source)
            except Exception as error:  # its GBNF parser raises nothing narrower
                raise RuntimeError(f"bad grammar: {error}") from None
    return MatcherConstraint(vocabulary, kind, grammar, prefix, True, exact)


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

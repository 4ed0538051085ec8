"""The constraint for a request's own format: `response_format`, or a grammar for tool calls."""

import json
from typing import Any, Literal

from llguidance import LLMatcher

from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import (
    Constraint,
    JsonConstraint,
    MatcherConstraint,
    RegexConstraint,
)
from vllm_aici.generation.grammars import gbnf, structural_tags
from vllm_aici.generation.matcher import regex_terminal
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.schema.compiler import SPACE, STYLES, Style
from vllm_aici.generation.schema.embedded import EmbeddedCheck
from vllm_aici.vocabulary import Vocabulary

# To write a reply; to judge one that a controller wrote; or to match the masks of vLLM's `guidance`
# back end, where forced text has one spelling in tokens and objects are open.
Purpose = Literal["write", "judge", "match"]

_LAYOUTS: dict[str, dict[str, Any]] = {
    "flexible": {"whitespace_flexible": True},
    "compact": {"whitespace_flexible": False},
    "spaced": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
}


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
            style = _style(whitespace if purpose != "judge" else True, exact)
            return JsonConstraint(
                vocabulary, source, style, purpose != "write", prefix=prefix, canonical=exact
            )
        case "regex" if not exact:
            return RegexConstraint(vocabulary, source, prefix=prefix)
        case "regex":
            grammar = f"start: {regex_terminal(source)}"
        case "choice":
            if not (options := json.loads(source)):
                raise RuntimeError("bad choice: the list is empty")
            grammar = "start: " + " | ".join(json.dumps(o, ensure_ascii=False) for o in options)
        case "structural_tag":
            return _Tagged(vocabulary, source, layout, spacing, prefix, exact)
        case _:
            grammar = gbnf.any_to_lark(source)
    return MatcherConstraint(vocabulary, kind, grammar, prefix, True, exact)


def _style(whitespace: bool | str, is_terse: bool) -> Style:
    if isinstance(whitespace, str):
        space = f"({regex_terminal(whitespace)}* & {SPACE})"
        return Style(space, space, space, is_terse)
    style = STYLES["flexible" if whitespace else "compact"]
    return style._replace(is_terse=True) if is_terse else style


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

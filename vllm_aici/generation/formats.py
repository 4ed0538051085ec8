"""The constraint for a request's own format: `response_format`, or a grammar for tool calls."""

import json
from typing import Literal

from vllm_aici.generation.constraints import (
    Constraint,
    JsonConstraint,
    MatcherConstraint,
    RegexConstraint,
)
from vllm_aici.generation.grammars import gbnf
from vllm_aici.generation.matcher import regex_terminal
from vllm_aici.generation.regexes.terminals import literal
from vllm_aici.generation.schema.compiler import SPACE, STYLES, Style
from vllm_aici.generation.tagged import TaggedConstraint
from vllm_aici.vocabulary import Vocabulary

# To write a reply; to judge one that a controller wrote; or to match the masks of vLLM's `guidance`
# back end, where forced text has one spelling in tokens and objects are open.
Purpose = Literal["write", "judge", "match"]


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
    style, writes = _style(whitespace if purpose != "judge" else True, exact), purpose == "write"
    match kind:
        case "json":
            return JsonConstraint(
                vocabulary, source, style, not writes, prefix=prefix, canonical=exact
            )
        case "regex" if not exact:
            return RegexConstraint(vocabulary, source, prefix=prefix)
        case "regex":
            grammar = f"start: {regex_terminal(source)}"
        case "choice":
            if not (options := json.loads(source)):
                raise RuntimeError("bad choice: the list is empty")
            grammar = "start: " + " | ".join(map(literal, options))
        case "structural_tag":
            return TaggedConstraint(
                vocabulary,
                source,
                style,
                extra_keys=not writes,
                has_decoys=writes,
                prefix=prefix,
                canonical=exact,
            )
        case _:
            grammar = gbnf.any_to_lark(source)
    return MatcherConstraint(vocabulary, kind, grammar, prefix, True, exact)


def _style(whitespace: bool | str, is_terse: bool) -> Style:
    if isinstance(whitespace, str):
        space = f"({regex_terminal(whitespace)}* & {SPACE})"
        return Style(space, space, space, is_terse)
    style = STYLES["flexible" if whitespace else "compact"]
    return style._replace(is_terse=True) if is_terse else style

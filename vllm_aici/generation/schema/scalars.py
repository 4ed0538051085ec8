"""The terminals for the strings and listed values that a branch allows."""

import json
from typing import Any

from vllm_aici.generation.regexes.terminals import Terminal, has_match
from vllm_aici.generation.schema import strings
from vllm_aici.generation.schema.branches import Branch, excluded, listed_values, types_of
from vllm_aici.generation.schema.dialects import QUOTE, Document

_KEYWORDS = {
    *("type", "enum", "const", "minLength", "maxLength", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_LARGEST_EXACT = 2**53
# To know that an intersection is not empty, llguidance spells out a match.
_MAX_INTERSECTED_LENGTH = 1000


def counts(branch: Branch, of: str) -> tuple[int, int | None]:
    """The least and the most `Length`, `Items` or `Properties`."""
    least = max((schema.get(f"min{of}", 0) for schema in branch), default=0)
    return least, min((s[f"max{of}"] for s in branch if f"max{of}" in s), default=None)


def fitting(document: Document, branch: Branch, values: list[Any]) -> list[Any]:
    """Those of `values` that `branch` allows."""
    if any(isinstance(value, dict | list) for value in values):
        return list(filter(document.validator({"allOf": [True, *branch]}).is_valid, values))
    own = list(map(_of_scalars, branch))
    limits = [key for schema in own for key in schema if key != "type"]
    are_texts = "string" in types_of(branch) and all(isinstance(value, str) for value in values)
    sources = [schema[QUOTE] for schema in branch if QUOTE in schema]
    for texts in sources:
        values = [v for v in values if not isinstance(v, str) or any(v and v in t for t in texts)]
    if not limits or (len(limits) == 1 and are_texts):  # as most are; it spares a validator
        return values
    return list(filter(document.validator({"allOf": [True, *own]}).is_valid, values))


def _of_scalars(schema: dict[str, Any]) -> dict[str, Any]:
    keywords = _KEYWORDS | {"not"} if excluded(schema) else _KEYWORDS
    return {key: value for key, value in schema.items() if key in keywords}


def spellings(value: Any) -> list[str]:
    """The JSON of a number, a boolean or null. `2.0` may also be written `2`."""
    texts = [json.dumps(value)]
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT:
        texts.append(str(int(value)))
    return texts


def string(document: Document, branch: Branch) -> Terminal | None:
    """Without the quotation marks. None if there is no such string."""
    parts, is_exact = [], True
    for schema in branch:
        if QUOTE in schema:
            if not any(schema[QUOTE]):
                return None
            parts.append(Terminal(strings.span_of(*schema[QUOTE]), True))
        if "pattern" in schema:
            parts.append(strings.of_pattern(document.patterns[schema["pattern"]]))
        if "format" in schema:
            parts.append(strings.of_format(schema["format"]))
    least, most = counts(branch, "Length")
    if most is not None and most < least:
        return None
    if parts and least > _MAX_INTERSECTED_LENGTH:
        least, is_exact = 0, False
    if least or most is not None or not parts:
        parts.append(Terminal(strings.of_length(least, most), True))
    for unwanted in filter(None, map(excluded, branch)):
        if "pattern" in unwanted:
            pattern = strings.of_pattern(document.patterns[unwanted["pattern"]])
            parts += [Terminal(f"~({pattern.lark})", True)] * pattern.is_exact
            is_exact &= pattern.is_exact
        elif texts := [value for value in listed_values(unwanted) or () if isinstance(value, str)]:
            parts.append(Terminal(f"~{strings.one_of(texts)}", True))
    if len(parts) == 1 and any(QUOTE in schema for schema in branch):
        return Terminal(parts[0].lark, is_exact)  # to ask for a match would compile the source
    both = intersection(parts)
    return both and Terminal(both.lark, both.is_exact and is_exact)


def intersection(parts: list[Terminal]) -> Terminal | None:
    """None if it is empty. Parts are dropped from the end while llguidance cannot tell."""
    is_exact = all(part.is_exact for part in parts)
    for count in range(len(parts), 0, -1):
        lark = " & ".join(f"({part.lark})" if count > 1 else part.lark for part in parts[:count])
        if (found := has_match(lark)) is not None:
            return Terminal(lark, is_exact and count == len(parts)) if found else None
    return Terminal(strings.of_length(0, None), False)

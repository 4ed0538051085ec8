"""A tool's arguments as XML elements, in which a string is unquoted and any other value is JSON.

The grammar holds each value to as much of its schema as a terminal can say. The check then reads
the arguments as vLLM's parser for the style would, and validates them as a whole.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, reduce
from operator import getitem
from typing import Any, NamedTuple

import jsonschema_rs

from vllm_aici.generation import quotes
from vllm_aici.generation.grammars.parts import ANY_TEXT, SPACE, Either, Parts, Repeat, Rule, Text
from vllm_aici.generation.matcher import run_terminal
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.terminals import literal, terminal
from vllm_aici.generation.schema import compile_schema, strings


class Style(NamedTuple):
    before_key: str
    after_key: str  # where `{raw}` tells a string from JSON
    closer: str
    lead: str = ""  # between those two, after optional whitespace
    has_lines: bool = False  # a value may stand on a line of its own


STYLES = {
    "qwen_xml": Style("<parameter=", ">", "</parameter>", has_lines=True),
    "glm_xml": Style("<arg_key>", "</arg_key>", "</arg_value>", lead="<arg_value>"),
    "minimax_xml": Style('<parameter name="', '">', "</parameter>"),
    "deepseek_xml": Style('<｜DSML｜parameter name="', '" string="{raw}">', "</｜DSML｜parameter>"),
    "deepseek_v4_1_xml": Style(
        '<｜DSML｜ parameter name="', '" string="{raw}">', "</｜DSML｜ parameter>"
    ),
}

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_SHARED = {"$defs", "definitions", "$schema"}  # what a property needs of the schema around it
# The keywords that the grammar enforces.
_OF_OBJECT = {"type", "properties", "required", "additionalProperties"} | _SHARED | _ANNOTATIONS
_OF_STRING = {"type", "minLength", "maxLength", "pattern"} | _ANNOTATIONS
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_ANY_KEY = Text(r'/[^\s<>"=]+/')
_MAX_DEPTH = 32
_MAX_STEPS = 20_000  # of multiplying out unions, after which a value is left to the check

Schema = dict[str, Any]


class Argument(NamedTuple):
    key: str
    value: Any
    start: int  # of the value
    end: int  # of the value
    after: int  # the end of the element


class Arguments:
    def __init__(self, schema: Any, style: Style, excludes: tuple[str, ...] = ()) -> None:
        self._schema = schema
        self._steps = 0
        self.is_exact = True  # whether all that the grammar allows is valid
        self._root: Schema = schema if isinstance(schema, dict) else {}
        self.style = style
        # The parsers of these styles also end a value where another parameter begins.
        self._cuts = [style.before_key] if style.closer == "</parameter>" else []
        self._excludes = (style.closer, *self._cuts, *excludes)

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return compile_schema(self._schema).validator

    @cached_property
    def _objects(self) -> list[Schema]:
        return self._choices(self._root)

    def parts(self, json_rule: Callable[[Any], Rule], any_order: bool) -> Parts:
        """Raises `RuntimeError` for a bad schema."""
        compile_schema(self._schema)
        is_one = len(self._objects) == 1
        self.is_exact &= is_one and not any_order
        return [Either([self._object(each, json_rule, any_order) for each in self._objects])]

    def read(self, text: bytes | bytearray) -> Iterator[Argument]:
        before, after, closer, lead = (re.escape(part.encode()) for part in self.style[:4])
        after = after.replace(re.escape(b"{raw}"), b"(?P<raw>true|false)")
        lead = rb"\s*" + lead if lead else b""
        closer = b"(?:%b|(?=%b))" % (closer, before) if self._cuts else closer
        element = b"(?s)%b(?P<key>.*?)%b%b(?P<value>.*?)%b" % (before, after, lead, closer)
        for found in re.finditer(element, text):
            key, (start, end) = found["key"].decode(errors="replace").strip(), found.span("value")
            if self.style.has_lines:
                start += text.startswith(b"\n", start, end)
                end -= text.endswith(b"\n", start, end)
            raw = found.groupdict().get("raw")
            value = self._parsed(key, text[start:end].decode(errors="replace"), raw)
            yield Argument(key, value, start, end, found.end())

    def _parsed(self, key: str, text: str, raw: bytes | None) -> Any:
        """Where the style does not say, a value is JSON if its schema has a type for that."""
        kinds: set[str | None] = set()
        # A reply is read even under a bad schema.
        with suppress(AttributeError, KeyError, TypeError):
            fields = (each.get("properties", {}).get(key, _extra(each)) for each in self._objects)
            kinds = {_kind(choice) for field in fields for choice in self._choices(field)}
        word = text.strip().lower()
        if raw != b"true" and "null" in kinds and text.lower() == "null":
            return None
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            kind = _kind({"const": value})
            if raw == b"false" or (raw is None and kind != "string" and kind in kinds):
                return value
        if raw != b"true" and "boolean" in kinds and word in ("true", "false", "1", "0"):
            return word in ("true", "1")
        if "number" in kinds and "string" not in kinds:
            with suppress(ValueError):
                return int(text)
        return text

    def _object(self, schema: Schema, json_rule: Callable[[Any], Rule], any_order: bool) -> Parts:
        fields, required = schema.get("properties", {}), schema.get("required", ())
        fields = fields | {key: _extra(schema) for key in required if key not in fields}
        elements = {
            key: self._element(key, field, json_rule)
            for key, field in fields.items()
            if field is not False
        }
        others = []
        is_open = "properties" not in schema or "additionalProperties" in schema
        if schema.get("patternProperties") or (is_open and _extra(schema) is not False):
            field = {} if "patternProperties" in schema else _extra(schema)
            others = self._element(_ANY_KEY, field, json_rule)
        self.is_exact &= schema.keys() <= _OF_OBJECT and not others
        parts: Parts = []
        for key, ways in elements.items():
            if any_order:
                others += ways
            else:
                parts.append(Either(ways if key in required else [*ways, []]))
        return [*parts, Repeat([Either(others)])] if others else parts

    def _element(
        self, key: str | Text, field: Any, json_rule: Callable[[Any], Rule]
    ) -> list[Parts]:
        """The ways to write one argument."""
        style, choices = self.style, self._choices(field)
        texts = [choice for choice in choices if _kind(choice) in ("string", None)]
        others = [choice for choice in choices if _kind(choice) != "string"]
        values: list[tuple[str, Parts]] = []
        if texts:
            # Without `{raw}`, only the text tells a string from JSON, so one terminal has both.
            values.append(("true", [self._text(texts if "{raw}" in style.after_key else choices)]))
        if not texts or (others and "{raw}" in style.after_key):
            own = {"anyOf": others} if texts else field
            values.append(("false", self._json(own, json_rule)))
        lead: Parts = [SPACE, style.lead] if style.lead else []
        ways: list[Parts] = []
        for raw, value in values:
            after = style.after_key.format(raw=raw)
            opener: Parts = [style.before_key, key, after]
            opener = [style.before_key + key + after] if isinstance(key, str) else opener
            ways.append([SPACE, *opener, *lead, *value, style.closer])
        return ways

    def _json(self, field: Schema, json_rule: Callable[[Any], Rule]) -> Parts:
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(self._root)):
            self.is_exact, field = False, {}  # apart from the root, such a reference is lost
        shared = {key: self._root[key] for key in _SHARED & self._root.keys()} if field else {}
        return [SPACE, json_rule(dict(sorted(shared.items())) | field), SPACE]

    def _text(self, choices: list[Schema]) -> Text:
        options = [self._terminal(choice) for choice in choices]
        if ANY_TEXT in options:
            return Text(excludes=self._excludes)
        lark = f"({' | '.join(options)})"
        if self.style.has_lines:
            # The parser drops a line break at each end, even if the value would need it.
            lark = rf"({lark} /\n/ | ({lark} & ~/(?s:.*)\n/))"
            lark = rf"(/\n/ {lark} | ({lark} & ~/\n(?s:.*)/))"
        return Text(lark, self._excludes)

    def _terminal(self, choice: Schema) -> str:
        kind = _kind(choice)
        if "const" in choice:
            self.is_exact &= choice.keys() <= {"const", "type"} | _ANNOTATIONS
            value = choice["const"]
            text = value if kind == "string" else json.dumps(value, ensure_ascii=False)
            return literal(text)
        if kind != "string":
            self.is_exact &= choice.keys() <= {"type"} | _ANNOTATIONS
            return {"null": '"null"', "boolean": "/true|false/"}.get(kind or "", ANY_TEXT)
        self.is_exact &= choice.keys() <= _OF_STRING
        factors = []
        if choice.keys() & {"minLength", "maxLength"}:
            least, most = int(choice.get("minLength", 0)), choice.get("maxLength")
            factors.append(f"/(?s:.){{{least},{'' if most is None else int(most)}}}/")
        if "pattern" in choice:
            pattern = terminal(syntax.parse(choice["pattern"], ecma=True), anywhere=True)
            self.is_exact &= pattern.is_exact
            factors.append(f"({pattern.lark})")
        # These terminals are for JSON's strings, and only a pointer could need an escape there.
        name = choice.get("format", "")
        if "pointer" not in name and name in strings.PATTERNS:
            factors.append(f"({strings.of_format(name).lark})")
        if source := choice.get("x-quote"):
            factors.append(f"{run_terminal(quotes.words(source))} & /(?s:.+)/")
        return f"({' & '.join(factors)})" if factors else ANY_TEXT

    def _choices(self, schema: Any, depth: int = 0) -> list[Schema]:
        """A schema as the members of a union, each with one type or value, or with none."""
        self._steps += 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            self.is_exact &= schema is True
            return [{}]
        for keyword in "$ref", "allOf", "anyOf", "oneOf", "enum", "type":
            value = schema.get(keyword)
            if value is None or (keyword == "type" and isinstance(value, str)):
                continue
            rest = {key: item for key, item in schema.items() if key != keyword}
            if keyword == "$ref":
                members = [self._resolved(value)]
            elif keyword == "allOf":
                members, rest = value[:1], rest | ({"allOf": value[1:]} if value[1:] else {})
            elif keyword == "enum":
                members = [{"const": item} for item in value]
            else:
                members = [{"type": kind} for kind in value] if keyword == "type" else value
            self.is_exact &= keyword != "oneOf"
            merged = (self._merged(rest, member) for member in members if member is not False)
            return [choice for each in merged for choice in self._choices(each, depth + 1)]
        if schema.get("nullable") is True:
            rest = {key: item for key, item in schema.items() if key != "nullable"}
            return [rest, {"type": "null"}]
        return [schema]

    def _merged(self, outer: Schema, inner: Any) -> Schema:
        """Where both have a keyword, it may allow more than the two do together."""
        inner = inner if isinstance(inner, dict) else {}
        both = (outer.keys() & inner.keys()) - _ANNOTATIONS
        self.is_exact &= all(outer[key] == inner[key] for key in both)
        merged = outer | inner
        if "properties" in both:
            merged["properties"] = outer["properties"] | inner["properties"]
        if "required" in both:
            merged["required"] = outer["required"] + inner["required"]
        return merged

    def _resolved(self, reference: str) -> Any:
        with suppress(KeyError, TypeError):
            head, *steps = (s.replace("~1", "/").replace("~0", "~") for s in reference.split("/"))
            return reduce(getitem, steps, {"#": self._root}[head])
        self.is_exact = False
        return {}


def _extra(schema: Schema) -> Any:
    return schema.get("additionalProperties", True)


def _kind(choice: Schema) -> str | None:
    if "const" in choice:
        return _KINDS.get(type(choice["const"]), "number")
    return "number" if choice.get("type") == "integer" else choice.get("type")

"""A request's tools: what is wrong with a call to one, and a constraint that writes a right one."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import LarkConstraint
from vllm_aici.generation.grammars import plain_lark, rules, terminals
from vllm_aici.generation.grammars.xml_arguments import STYLES
from vllm_aici.generation.matcher import BYTES
from vllm_aici.generation.regexes import searcher, syntax
from vllm_aici.generation.replies.call_formats import CallFormat, format_of
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.schema.compiler import STYLES as JSON_STYLES
from vllm_aici.generation.tagged import TaggedConstraint
from vllm_aici.isolation import require_private
from vllm_aici.vocabulary import Vocabulary

# vLLM shows a custom tool to the model as a function with this one argument.
INPUT = "input"
_CUSTOM = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_SPACE = {"type": "regex", "pattern": r"[ \n\r\t]{0,8}"}

Tag = dict[str, Any]


class Tool(NamedTuple):
    schema: Any
    syntax: str = ""  # of a custom tool's grammar: "lark" or "regex"
    grammar: str = ""


class Tools(dict[str, Tool]):
    """By name. They are given as in chat completions, or flat as in the Responses API."""

    def __init__(self, tools: Iterable[Mapping[str, Any]]) -> None:
        for tool in tools:
            kind = tool.get("type", "function")
            own = tool.get(kind) or tool
            if kind == "function":
                schema = own.get("parameters") or {"properties": {}}
                self[own["name"]] = Tool({"type": "object", **schema})
            elif kind == "custom":
                grammar = (form := own.get("format") or {}).get("grammar") or form
                dialect, source = grammar.get("syntax", ""), grammar.get("definition", "")
                self[own["name"]] = Tool(_CUSTOM, dialect, source)

    def fault(self, name: str, arguments: dict[str, Any] | None) -> tuple[str, str | None] | None:
        """What is wrong with a call, and in which argument if it is in one.

        Raises `RuntimeError` if the tool's own schema or grammar is bad.
        """
        if name not in self:
            return f"there is no tool {name[:80]!r}", None
        if arguments is None:
            return "the arguments are not a JSON object", None
        tool = self[name]
        try:
            for error in compile_schema(tool.schema).validator.iter_errors(arguments):
                path = error.instance_path
                return error.message[:200], str(path[0]) if path else None
        except ValueError as error:  # such as a lone surrogate
            return str(error), None
        if tool.grammar and not _matches(tool, arguments[INPUT]):
            return "the input does not match the tool's grammar", INPUT
        return None


def _matches(tool: Tool, text: str) -> bool:
    if tool.syntax == "regex":
        require_private()
        try:
            return bool(searcher(tool.grammar).whole.fullmatch(text))
        except ValueError as error:
            raise RuntimeError(f"bad regex: {error}") from None
    constraint = LarkConstraint(BYTES, plain_lark.without_lexer(tool.grammar) or tool.grammar)
    for byte in text.encode():
        if not constraint.token_allowed(byte):
            return False
        constraint.append_token(byte)
    return constraint.eos_allowed()


class CallConstraint(TaggedConstraint):
    """One call to one of `tools`, in the server's format, from its opener to its closer."""

    def __init__(
        self, vocabulary: Vocabulary, tools: Iterable[Mapping[str, Any]], *, prefix: bytes = b""
    ) -> None:
        form, calls = _any_call(vocabulary, tools)
        # A call's part of the reply may begin with what leads to it.
        if form.body == "harmony":
            lead = _row("<|start|>assistant")
        elif form.body == "list":
            lead = _row(form.opener, _SPACE, _optional(_row("[", _SPACE)))
        else:
            lead = _row(form.section[0], _SPACE) if form.section else _row()
        tag = _row(_optional(lead), calls)
        source = json.dumps({"format": tag})
        super().__init__(vocabulary, source, JSON_STYLES["flexible"], prefix=prefix)

    def checks(self) -> list[Check]:
        """None once it has been given a call's beginning, to which no generation could go back."""
        checks = super().checks()
        return [] if self.appended else checks


def required_call(vocabulary: Vocabulary, tools: Iterable[Mapping[str, Any]]) -> str:
    """The structural tag of a reply that is just one call to one of `tools`."""
    form, call = _any_call(vocabulary, tools)
    if form.body == "list":
        call = _row(form.opener, _SPACE, "[", call, "]")
    elif form.section:
        call = _row(form.section[0], _SPACE, call, _SPACE, form.section[1])
    return json.dumps({"type": "structural_tag", "format": call})


def _any_call(vocabulary: Vocabulary, tools: Iterable[Mapping[str, Any]]) -> tuple[CallFormat, Tag]:
    if (form := format_of(vocabulary)) is None:
        raise RuntimeError("the server has no tool parser, so calls have no format")
    if not (named := Tools(tools)):
        raise RuntimeError("bad tools: there is none to call")
    return form, _either(_call(form, name, tool) for name, tool in named.items())


def _call(form: CallFormat, name: str, tool: Tool) -> Tag:
    arguments = _arguments(form, tool)
    if form.body in ("envelope", "list"):
        pieces = "{", '"name"', ":", json.dumps(name, ensure_ascii=False), ",", '"arguments"', ":"
        members = [*(_row(piece, _SPACE) for piece in pieces), arguments, _SPACE]
        if form.body == "list":
            return _row(*members, "}")
        return _row(form.opener, _SPACE, *members, "}", _SPACE, form.closer)
    if form.body == "harmony":
        to, channel = f" to=functions.{name}", "<|channel|>commentary"
        kinds = _either(map(_row, (" <|constrain|>json", "<|constrain|>json", " json", "")))
        header = _either([_row(channel + to), _row(to + channel)])
        return _row(header, kinds, form.name_end, arguments)
    begin = form.opener + form.head + name + form.name_end
    return {"type": "tag", "begin": begin, "content": arguments, "end": form.tail + form.closer}


def _arguments(form: CallFormat, tool: Tool) -> Tag:
    if (parsed := _rules_of(tool)) is None:
        return {"type": "json_schema", "json_schema": tool.schema, "style": form.style or "json"}
    # What ends the input belongs to its grammar, whose last terminal might otherwise swallow it.
    if form.style:
        style = STYLES[form.style]
        line = "\n" * style.has_lines
        opener = style.before_key + INPUT + style.after_key.format(raw="true")
        lead: list[str | Tag] = [_SPACE, style.lead] if style.lead else []
        grammar = _enclosed(parsed, line, line + style.closer)
        return _row(_SPACE, opener, *lead, grammar, _SPACE)
    parsed.escape_for_json()
    key = json.dumps(INPUT)
    return _row("{", _SPACE, key, _SPACE, ":", _SPACE, _enclosed(parsed, '"', '"'), _SPACE, "}")


def _rules_of(tool: Tool) -> rules.Rules | None:
    """None where there is no grammar, or one that needs llguidance's own lexer."""
    if not tool.grammar:
        return None
    if tool.syntax == "lark":
        return plain_lark.parse(tool.grammar)
    parsed = rules.Rules()
    try:
        tree = syntax.parse(re.sub(r"^\^|(?<!\\)\$$", "", tool.grammar))
        parsed.names["start"] = parsed.add_regex(tree)
    except ValueError:
        return None
    return parsed


def _enclosed(parsed: rules.Rules, before: str, after: str) -> Tag:
    first, last = (parsed.add_regex(rules.literal(text)) for text in (before, after))
    parsed.names["enclosed "] = parsed.add(rules.Node("all", (first, parsed.names["start"], last)))
    try:
        return {"type": "grammar", "grammar": terminals.to_lark(parsed, "enclosed ")}
    except ValueError as error:
        raise RuntimeError(f"bad grammar of a tool: {error}") from None


def _row(*elements: str | Tag) -> Tag:
    tags = [{"type": "const_string", "value": e} if isinstance(e, str) else e for e in elements]
    return {"type": "sequence", "elements": tags}


def _optional(tag: Tag) -> Tag:
    return {"type": "optional", "content": tag}


def _either(options: Iterable[Tag]) -> Tag:
    return {"type": "or", "elements": list(options)}

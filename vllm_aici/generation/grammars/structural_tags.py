"""Turns a structural tag into Lark. vLLM's tool parsers describe a model's calls in that notation.

llguidance's lexer is greedy and never goes back, so a terminal for free text would swallow the
start of the marker that ends it. Therefore free text and the literal after it are one terminal,
in which the text cannot contain that literal.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from vllm_aici.generation.grammars.gbnf import any_to_lark
from vllm_aici.generation.matcher import regex_terminal
from vllm_aici.vocabulary import Vocabulary


class _Text(NamedTuple):
    """Matches of `pattern` that contain none of `excludes`."""

    excludes: tuple[str, ...] = ()
    pattern: str = "(?s:.*)"


class _Rule(NamedTuple):
    lark: str
    capture: str = ""


class _Either(NamedTuple):
    options: "list[_Parts]"


class _Repeat(NamedTuple):
    parts: "_Parts"
    least: int = 0
    most: int | None = None


_Parts = list[str | _Text | _Rule | _Either | _Repeat]
_SPACE = _Text(pattern=r"[ \n\r\t]{0,8}")

# For each style of arguments: what opens a parameter, what leads to its value, and what closes it.
_XML_STYLES = {
    "qwen_xml": ("<parameter={key}>", "", "</parameter>"),
    "glm_xml": ("<arg_key>{key}</arg_key>", "<arg_value>", "</arg_value>"),
    "minimax_xml": ('<parameter name="{key}">', "", "</parameter>"),
    "deepseek_xml": ('<｜DSML｜parameter name="{key}" string="{raw}">', "", "</｜DSML｜parameter>"),
    "deepseek_v4_1_xml": (
        '<｜DSML｜ parameter name="{key}" string="{raw}">',
        "",
        "</｜DSML｜ parameter>",
    ),
}


#: For a schema: its Lark, and the name that its values are captured under.
JsonRule = Callable[[Any], tuple[str, str]]


def to_lark(vocabulary: Vocabulary, source: str, json_rule: JsonRule) -> str:
    """Raises `RuntimeError` for a bad or unknown tag."""
    try:
        tag = json.loads(source)
        if "structures" in tag:  # the older notation
            tags = [
                {**each, "content": {"type": "json_schema", "json_schema": each["schema"]}}
                for each in tag["structures"]
            ]
            tag["format"] = {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
        return _Writer(vocabulary).grammar(_Reader(vocabulary, json_rule).read(tag["format"]))
    except KeyError as error:
        raise RuntimeError(f"bad structural tag: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RuntimeError(f"bad structural tag: {error}") from None


class _Reader:
    def __init__(self, vocabulary: Vocabulary, json_rule: JsonRule) -> None:
        self._vocabulary = vocabulary
        self._json_rule = json_rule

    def read(self, node: dict[str, Any], ends: tuple[str, ...] = ()) -> _Parts:
        """`ends` close the tag that `node` is in, so its free text cannot hold them."""
        excludes = (*node.get("excludes", ()), *ends)
        match kind := node["type"]:
            case "const_string":
                return [str(node["value"])]
            case "any_text" if node.get("max_tokens") is None:
                most = node.get("max_chars")
                return [_Text(excludes) if most is None else _Text(excludes, f"(?s:.{{0,{most}}})")]
            case "regex":
                return [_Text(pattern=node["pattern"])]
            case "grammar":
                return [_Rule(f"%lark {{\n{any_to_lark(node['grammar'])}\n}}")]
            case "json_schema" if node.get("style", "json") == "json":
                return [_Rule(*self._json_rule(node["json_schema"]))]
            case "json_schema" | "qwen_xml_parameter":
                return self._parameters(node["json_schema"], node.get("style", "qwen_xml"), ends)
            case "token":
                return [self._literal(node)]
            case "sequence":
                return [part for each in node["elements"] for part in self.read(each, ends)]
            case "or":
                return [_Either([self.read(each, ends) for each in node["elements"]])]
            case "tag":
                return self._tag(node)
            case "optional":
                return [_Either([self.read(node["content"], ends), []])]
            case "star" | "plus":
                return [_Repeat(self.read(node["content"], ends), int(kind == "plus"))]
            case "repeat":
                most = None if node["max"] < 0 else node["max"]
                return [_Repeat(self.read(node["content"], ends), node["min"], most)]
            case "triggered_tags":
                text = _Text((*node["triggers"], *excludes))
                return self._tags(node, text, around=[text])
            case "tags_with_separator":
                return self._tags(node, node["separator"], around=[])
        raise ValueError(f"the format {kind!r} cannot be used beside a controller")

    def _tag(self, node: dict[str, Any]) -> _Parts:
        ends = node["end"] if isinstance(node["end"], list) else [node["end"]]
        closers = [self._literal(end) for end in ends]
        content = self.read(node["content"], tuple(e for e in closers if isinstance(e, str)))
        return [self._literal(node["begin"]), *content, _Either([[end] for end in closers])]

    def _tags(self, node: dict[str, Any], between: str | _Text, around: _Parts) -> _Parts:
        if not node["tags"]:
            raise ValueError("`tags` is empty")
        one = _Either([self._tag(tag) for tag in node["tags"]])
        more = [] if node.get("stop_after_first") else [_Repeat([between, one]), *around]
        if node.get("at_least_one"):
            return [one, *more]
        return [_Either([[*around, one, *more], around])]

    def _literal(self, value: str | dict[str, Any]) -> str | _Rule:
        if isinstance(value, str):
            return value
        token = value["token"]
        (token,) = self._vocabulary.tokenize(token) if isinstance(token, str) else [int(token)]
        return _Rule(f"<[{token}]>")

    def _parameters(self, schema: Any, style: str, ends: tuple[str, ...]) -> _Parts:
        if style not in _XML_STYLES:
            raise ValueError(f"arguments in the style {style!r} cannot be used beside a controller")
        if not isinstance(schema, dict) or "properties" not in schema:
            return [_Text(ends)]
        opener, lead, closer = _XML_STYLES[style]
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        parts: _Parts = []
        for key, field in schema["properties"].items():
            ways: list[_Parts] = []
            for choice in _choices(field, schema):
                if raw := _is_string(choice):
                    value = _raw_string(choice, closer)
                else:
                    value = [_SPACE, _Rule(*self._json_rule(definitions | choice)), _SPACE]
                start: _Parts = [_SPACE, opener.format(key=key, raw=json.dumps(raw))]
                ways.append([*start, _SPACE, lead, *value] if lead else [*start, *value])
                ways[-1].append(closer)
            parts.append(_Either(ways if key in schema.get("required", ()) else [*ways, []]))
        return [*parts, _SPACE]


def _choices(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A union's members, since a string among them is written in another way than the rest."""
    if not isinstance(schema, dict):
        return [{}]
    if len(path := schema.get("$ref", "").split("/")) == 3:
        return _choices(root[path[1]][path[2]], root)
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [choice for member in members for choice in _choices(member, root)]
    kinds = schema.get("type")
    if "enum" in schema:
        return [{"const": value} for value in schema["enum"]]
    return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]


def _is_string(schema: dict[str, Any]) -> bool:
    return isinstance(schema["const"], str) if "const" in schema else schema.get("type") == "string"


def _raw_string(schema: dict[str, Any], closer: str) -> _Parts:
    """A string as XML arguments have it: unquoted, and perhaps on a line of its own."""
    if "const" in schema:
        pattern = _escaped(schema["const"])
    elif "pattern" in schema:
        pattern = schema["pattern"].removeprefix("^").removesuffix("$")
    else:
        pattern = f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"
    return [_Text((closer,), rf"\n?(?:{pattern})\n?")]


class _Writer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._specials = dict(vocabulary.spec.special_tokens)
        self._names: dict[str, str] = {}  # by definition
        self._options: dict[str, str] = {}  # by name

    def grammar(self, parts: _Parts) -> str:
        start = self._write(parts, ())
        rules = (f"{n}{self._options.get(n, '')}: {d}" for d, n in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def _write(self, parts: _Parts, texts: Sequence[_Text]) -> str:
        """`texts` come first, and wait for the literal that they can be joined to."""
        written: list[str] = []
        texts = list(texts)
        for position, part in enumerate(parts):
            rest = parts[position + 1 :]
            if isinstance(part, _Text):
                texts.append(part)
                continue
            if isinstance(part, str):
                if not part:
                    continue
                first, *pieces = self._pieces(part)
                if texts and isinstance(first, str):
                    written.append(self._terminal(texts, first))
                else:
                    written += [self._terminal(texts), _spelled(first)]
                written += map(_spelled, pieces)
            elif isinstance(part, _Rule):
                written += [self._terminal(texts), name := self._named("rule", part.lark)]
                if part.capture:
                    self._options[name] = f"[capture={json.dumps(part.capture)}]"
            elif isinstance(part, _Either):
                # An option that ends in text, or is empty, has to be joined to what follows.
                is_open = any(_is_open(option, bool(texts)) for option in part.options)
                options = (self._write(o + rest if is_open else o, texts) for o in part.options)
                written.append(self._named("rule", " | ".join(options)))
                if is_open:
                    return " ".join(filter(None, written))
            elif texts and part.most != 0:
                most = part.most and part.most - 1
                once = [*part.parts, _Repeat(part.parts, max(0, part.least - 1), most)]
                ways = [once] if part.least else [once, []]
                return " ".join([*written, self._write([_Either(ways), *rest], texts)])
            elif part.most != 0:
                body = self._named("rule", self._write(part.parts, ()))
                written.append(f"{body}{{{part.least},{'' if part.most is None else part.most}}}")
            else:
                continue
            texts = []
        return " ".join(filter(None, [*written, self._terminal(texts)])) or '""'

    def _pieces(self, literal: str) -> list[str | int]:
        """Its text, and the special tokens that it spells."""
        names = sorted((name for name in self._specials if name in literal), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, names))})", literal) if names else [literal]
        return [self._specials.get(piece, piece) for piece in pieces if piece]

    def _terminal(self, texts: Iterable[_Text], literal: str = "") -> str:
        factors = []
        for text in texts:
            factor = f"/{regex_to_lark(text.pattern or '(?:)', 'dw')}/"  # ASCII, as in xgrammar
            ends_it = [literal] if text.pattern.startswith("(?s:.") else []
            if banned := "|".join(map(_escaped, filter(None, (*text.excludes, *ends_it)))):
                factor = f"({factor} & ~{regex_terminal(f'(?s:.*)(?:{banned})(?s:.*)')})"
            factors.append(factor)
        if not factors:
            return ""
        return self._named("TEXT", " ".join([*factors, *([_spelled(literal)] if literal else [])]))

    def _named(self, kind: str, definition: str) -> str:
        return self._names.setdefault(definition, f"{kind}_{len(self._names)}")


def _is_open(parts: _Parts, after_text: bool) -> bool:
    for part in parts:
        if isinstance(part, _Either):
            after_text = any(_is_open(option, after_text) for option in part.options)
        elif part != "" and not isinstance(part, _Repeat):
            after_text = isinstance(part, _Text)
    return after_text


def _spelled(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)

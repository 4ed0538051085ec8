"""Turns a structural tag into Lark. vLLM's tool parsers describe a model's calls in that notation.

llguidance's lexer is greedy and never goes back, so a terminal for free text would swallow the
start of the marker that ends it. Therefore free text and the literal after it are one terminal,
in which the text cannot contain that literal.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llguidance import regex_to_lark

from vllm_aici.generation.grammars.gbnf import any_to_lark
from vllm_aici.generation.grammars.parts import SPACE, Either, Parts, Repeat, Rule, Text
from vllm_aici.generation.grammars.xml_arguments import STYLES, Arguments
from vllm_aici.generation.matcher import regex_terminal
from vllm_aici.generation.regexes import terminals
from vllm_aici.generation.schema import Compiled
from vllm_aici.vocabulary import Vocabulary

#: For a schema: what it compiles to, and the Lark to use.
Compile = Callable[[Any], tuple[Compiled, str]]


class Translation:
    """A tag's grammar, and what has to be checked of the values that the grammar captures."""

    def __init__(self, vocabulary: Vocabulary, source: str, compile_json: Compile) -> None:
        """Raises `RuntimeError` for a bad or unknown tag."""
        self.values: dict[str, Compiled | Arguments] = {}  # by their capture's name
        self.openers: set[str] = set()  # one of them stands before any value that may be invalid
        self._vocabulary = vocabulary
        self._compile_json = compile_json
        self._opener = ""  # of the tag that is being read
        try:
            tag = json.loads(source)
            if "structures" in tag:  # the older notation
                tags = [
                    {**each, "content": {"type": "json_schema", "json_schema": each["schema"]}}
                    for each in tag["structures"]
                ]
                tag["format"] = {
                    "type": "triggered_tags",
                    "triggers": tag["triggers"],
                    "tags": tags,
                }
            self.lark = _Writer(vocabulary).grammar(self._read(tag["format"]))
        except KeyError as error:
            raise RuntimeError(f"bad structural tag: {error} is missing") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise RuntimeError(f"bad structural tag: {error}") from None

    def _read(self, node: dict[str, Any], ends: tuple[str, ...] = ()) -> Parts:
        """`ends` close the tag that `node` is in, so its free text cannot hold them."""
        excludes = (*node.get("excludes", ()), *ends)
        match kind := node["type"]:
            case "const_string":
                return [str(node["value"])]
            case "any_text" if node.get("max_tokens") is None:
                most = node.get("max_chars")
                return [Text(f"/(?s:.){{0,{'' if most is None else most}}}/", excludes, True)]
            case "regex":
                # Its `\d` and `\w` are ASCII, as in xgrammar.
                return [Text(f"/{regex_to_lark(node['pattern'] or '(?:)', 'dw')}/")]
            case "grammar":
                return [Rule(f"%lark {{\n{any_to_lark(node['grammar'])}\n}}")]
            case "json_schema" if node.get("style", "json") == "json":
                return [self._json(node["json_schema"])]
            case "json_schema" | "qwen_xml_parameter":
                return self._arguments(node)
            case "token":
                return [self._literal(node)]
            case "sequence":
                return [part for each in node["elements"] for part in self._read(each, ends)]
            case "or":
                return [Either([self._read(each, ends) for each in node["elements"]])]
            case "tag":
                return self._tag(node)
            case "optional":
                return [Either([self._read(node["content"], ends), []])]
            case "star" | "plus":
                return [Repeat(self._read(node["content"], ends), int(kind == "plus"))]
            case "repeat":
                most = None if node["max"] < 0 else node["max"]
                return [Repeat(self._read(node["content"], ends), node["min"], most)]
            case "triggered_tags" | "token_triggered_tags":
                tokens = [*node.get("trigger_tokens", ()), *node.get("exclude_tokens", ())]
                names = [t if isinstance(t, str) else self._vocabulary.spell([t]) for t in tokens]
                triggers = names if tokens else node["triggers"]
                text = Text(excludes=(*triggers, *excludes), is_free=True)
                return self._tags(node, text, around=[text])
            case "tags_with_separator":
                return self._tags(node, node["separator"], around=[])
        raise ValueError(f"the format {kind!r} cannot be used beside a controller")

    def _tag(self, node: dict[str, Any]) -> Parts:
        ends = node["end"] if isinstance(node["end"], list) else [node["end"]]
        closers = [self._literal(end) for end in ends]
        begin, outer = self._literal(node["begin"]), self._opener
        self._opener = begin if isinstance(begin, str) and begin else outer
        content = self._read(node["content"], tuple(e for e in closers if isinstance(e, str)))
        self._opener = outer
        end = Either([[closer] for closer in closers])
        match content:
            case [*before, Rule(list(arguments), capture)]:
                # Only the end tells that no further argument follows, so the capture takes it in.
                return [begin, *before, Rule([*arguments, end], capture)]
        return [begin, *content, end]

    def _tags(self, node: dict[str, Any], between: str | Text, around: Parts) -> Parts:
        if not node["tags"]:
            raise ValueError("`tags` is empty")
        one = Either([self._tag(tag) for tag in node["tags"]])
        more = [] if node.get("stop_after_first") else [Repeat([between, one]), *around]
        if node.get("at_least_one"):
            return [one, *more]
        return [Either([[*around, one, *more], around])]

    def _literal(self, value: str | dict[str, Any]) -> str | Rule:
        if isinstance(value, str):
            return value
        if isinstance(token := value["token"], str):
            return token
        if self._vocabulary.token_bytes(token):
            return self._vocabulary.spell([token])
        return Rule(f"<[{token}]>")

    def _json(self, schema: Any) -> Rule:
        compiled, lark = self._compile_json(schema)
        return self._captured(f"%lark {{\n{lark}\n}}", compiled)

    def _arguments(self, node: dict[str, Any]) -> Parts:
        if (style := node.get("style", "qwen_xml")) not in STYLES:
            raise ValueError(f"arguments in the style {style!r} cannot be used beside a controller")
        arguments = Arguments(node["json_schema"], STYLES[style], tuple(node.get("excludes", ())))
        parts = arguments.parts(self._json, node.get("any_order", False))
        return [self._captured([*parts, SPACE], arguments)]

    def _captured(self, body: str | Parts, value: Compiled | Arguments) -> Rule:
        self.values[name := f"value-{len(self.values)}"] = value
        if not value.is_exact:
            self.openers.add(self._opener)
        return Rule(body, name)


class _Writer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._names: dict[str, str] = {}  # by definition
        self._options: dict[str, str] = {}  # by name

    def grammar(self, parts: Parts) -> str:
        start = self._write(parts, ())
        rules = (f"{n}{self._options.get(n, '')}: {d}" for d, n in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def _write(self, parts: Parts, texts: Sequence[Text]) -> str:
        """`texts` come first, and wait for the literal that they can be joined to."""
        written: list[str] = []
        texts = list(texts)
        for position, part in enumerate(parts):
            rest = parts[position + 1 :]
            if isinstance(part, Text):
                texts.append(part)
                continue
            if isinstance(part, str):
                if not part:
                    continue
                first, *pieces = _pieces(self._vocabulary, part)
                if texts and isinstance(first, str):
                    written.append(self._terminal(texts, first))
                else:
                    written += [self._terminal(texts), _spelled(first)]
                written += map(_spelled, pieces)
            elif isinstance(part, Rule):
                body = part.body if isinstance(part.body, str) else self._write(part.body, ())
                # Two schemas may have one grammar, and each needs a rule of its own.
                name = self._named("rule", f"{body} // {part.capture}")
                written += [self._terminal(texts), name]
                if part.capture:
                    self._options[name] = f"[capture={json.dumps(part.capture)}]"
            elif isinstance(part, Either):
                # An option that ends in text, or is empty, has to be joined to what follows.
                is_open = any(_is_open(option, bool(texts)) for option in part.options)
                options = (self._write(o + rest if is_open else o, texts) for o in part.options)
                written.append(self._named("rule", " | ".join(options)))
                if is_open:
                    return " ".join(filter(None, written))
            elif texts and part.most != 0:
                most = part.most and part.most - 1
                once = [*part.parts, Repeat(part.parts, max(0, part.least - 1), most)]
                ways = [once] if part.least else [once, []]
                return " ".join([*written, self._write([Either(ways), *rest], texts)])
            elif part.most != 0:
                body = self._named("rule", self._write(part.parts, ()))
                written.append(f"{body}{{{part.least},{'' if part.most is None else part.most}}}")
            else:
                continue
            texts = []
        return " ".join(filter(None, [*written, self._terminal(texts)])) or '""'

    def _terminal(self, texts: Iterable[Text], literal: str = "") -> str:
        factors = []
        for text in texts:
            factor, ends_it = text.lark, [literal] if text.is_free else []
            if banned := "|".join(map(_escaped, filter(None, (*text.excludes, *ends_it)))):
                factor = f"({factor} & ~{regex_terminal(f'(?s:.*)(?:{banned})(?s:.*)')})"
            factors.append(factor)
        if not factors:
            return ""
        return self._named("TEXT", " ".join([*factors, *([_spelled(literal)] if literal else [])]))

    def _named(self, kind: str, definition: str) -> str:
        return self._names.setdefault(definition, f"{kind}_{len(self._names)}")


def _pieces(vocabulary: Vocabulary, literal: str) -> list[str | int]:
    """Its text, and the special tokens that it spells."""
    specials = {name: token for name, token in vocabulary.spec.special_tokens if name in literal}
    names = sorted(specials, key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, names))})", literal) if names else [literal]
    return [specials.get(piece, piece) for piece in pieces if piece]


def _is_open(parts: Parts, after_text: bool) -> bool:
    for part in parts:
        if isinstance(part, Either):
            after_text = any(_is_open(option, after_text) for option in part.options)
        elif part != "" and not isinstance(part, Repeat):
            after_text = isinstance(part, Text)
    return after_text


def _spelled(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else terminals.literal(piece)


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)

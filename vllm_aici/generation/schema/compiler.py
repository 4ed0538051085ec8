"""From a schema to a Lark grammar, and to the shapes that tell a check what the grammar leaves.

llguidance has a compiler for schemas too. This one exists because that one refuses what it cannot
say, where we want the nearest grammar, and because it lets some invalid numbers and keys through.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_aici.generation.regexes.terminals import Terminal, has_match
from vllm_aici.generation.schema import decoys, members, numbers, scalars, strings
from vllm_aici.generation.schema.branches import (
    Branch,
    Expander,
    Implied,
    canonical,
    excluded,
    listed_values,
    types_of,
)
from vllm_aici.generation.schema.dialects import Document, Schema, bad_schema
from vllm_aici.generation.schema.escapes import spell_char
from vllm_aici.generation.schema.members import Member, Members
from vllm_aici.generation.schema.rules import Alternative, Repeated, Rules
from vllm_aici.generation.schema.scanner import pointer
from vllm_aici.generation.schema.shapes import Parts, Shape, mark_checks

MAX_RULE_DEPTH = 2400  # llguidance runs out of stack at about 3,000
# Of the characters in one `enum`. Past this, escapes for plain letters take too long to compile.
_MAX_ESCAPABLE = 50_000
# No library escapes these. Each other character is a piece of its own.
_PIECES = re.compile(r"(?s)([\w .-]+)|(.)", re.ASCII)

# A model that may not write what it wants often writes blank space instead, so a run of it is
# bounded. Only the indentation of its last line may be long.
SPACE = r"/[ \t\r\n]{0,20}|[ \t\r\n]{0,19}\n(?: {1,160}|\t{1,40})/"


class Style(NamedTuple):
    """Which of the spellings of a valid document may be written."""

    before: str = ""  # a terminal for what may stand before `,`, `:`, `]` and `}`
    after: str = ""  # after `,` and `:`
    inside: str = ""  # after `[` and `{`
    is_terse: bool = True  # plain letters of keys and enums have no escape, so they can be forced


STYLES = {
    "flexible": Style(SPACE, SPACE, SPACE, is_terse=False),
    "spaced": Style(after="/ ?/"),
    "compact": Style(),
}


class Compiler:
    def __init__(self, document: Document, style: Style, extra_keys: bool) -> None:
        self._extra_keys = extra_keys
        self._document = document
        self._style = style
        self._expander = Expander(document)
        self._rules = rules = Rules()
        self._shapes: dict[object, Shape] = {}
        self._waiting: list[tuple[Shape, list[Branch]]] = []
        self._with_decoys: dict[str, str] = {}  # the other definition of some terminals
        self._comma, self._colon = (self._mark(style.before, c, style.after) for c in ",:")
        self._open = {c: self._mark("", c, style.inside) for c in "[{"}
        self._close = {c: self._mark(style.before, c, "") for c in "]}"}
        self._decoy = rules.add([rules.leaf(decoys.KEY_TERMINAL), rules.leaf(decoys.END_TERMINAL)])
        self.keys_may_repeat = False

        self.root = self._shape([document.root])
        for shape, branches in self._waiting:
            self._fill(shape, branches)
        productive = rules.productive()
        if self.root.rule not in productive:
            raise bad_schema(self._why_unsatisfiable(productive))
        if rules.is_deeper_than(MAX_RULE_DEPTH, self.root.rule):
            raise bad_schema(f"its grammar is deeper than the limit of {MAX_RULE_DEPTH} rules")
        self.lark = rules.lark(self.root.rule, productive - {self._decoy}, {})
        self.lark_with_decoys = rules.lark(self.root.rule, productive, self._with_decoys)
        mark_checks(self._shapes.values())

    def _mark(self, before: str, char: str, after: str) -> str:
        first, last = (space and self._rules.leaf(space) for space in (before, after))
        parts = [name for name in (first, last) if name]
        return self._rules.leaf(f'{first} "{char}" {last}'.strip(), parts=parts)

    def _shape(self, schemas: Sequence[Schema]) -> Shape:
        schemas = list({id(s): s for s in schemas if s is not True}.values())
        branches, is_exact = self._expander.expand(schemas)
        identity = tuple(tuple(map(id, branch)) for branch in branches)
        key = identity if is_exact else (None, *map(id, schemas))
        if key not in self._shapes:
            shape = Shape(self._document, schemas, self._rules.add(), is_loose=not is_exact)
            self._shapes[key] = shape
            self._waiting.append((shape, branches))
        return self._shapes[key]

    def _fill(self, shape: Shape, branches: list[Branch]) -> None:
        scalar_values = []
        kinds = Counter(kind for branch in branches for kind in types_of(branch))
        for branch in branches:
            listed = _listed(branch)
            if listed is None:
                types = self._add_open_ended(shape, branch, kinds)
                listed = [None] * ("null" in types) + [True, False] * ("boolean" in types)
            for value in listed and scalars.fitting(self._document, branch, listed):
                if isinstance(value, dict | list):
                    self._rules.extend(shape.rule, self._literal(value))
                    (shape.objects if isinstance(value, dict) else shape.arrays).append(Parts())
                else:
                    scalar_values.append(value)
        shape.constants = [value for value in scalar_values if isinstance(value, str)]
        if scalar_values:
            self._rules.extend(shape.rule, [self._one_of(scalar_values)])

    def _add_open_ended(self, shape: Shape, branch: Branch, kinds: Counter[str]) -> set[str]:
        """Add the strings, numbers, arrays and objects. Return all of the branch's types.

        `kinds` counts the shape's branches that have each type.
        """
        types = types_of(branch)
        for unwanted in filter(None, map(excluded, branch)):
            if "pattern" in unwanted:
                types &= {"string"}
            elif types - {"string", "boolean", "null"}:
                values = listed_values(unwanted) or ()
                shape.is_loose |= not all(isinstance(v, str | bool | None) for v in values)
        if "string" in types and (string := scalars.string(self._document, branch)):
            self._rules.extend(shape.rule, [self._string(shape, string)])
            bounds = scalars.counts(branch, "Length")
            shape.lengths.append(bounds if string.lark == strings.of_length(*bounds) else None)
        if "integer" in types:
            allowed = numbers.range_of(branch, "number" not in types)
            self._rules.extend(shape.rule, *self._number(shape, allowed, kinds["integer"] == 1))
        if "array" in types:
            self._rules.extend(shape.rule, *self._array(shape, branch))
        if "object" in types:
            self._rules.extend(shape.rule, *self._object(shape, branch, kinds["object"] == 1))
        return types

    def _number(
        self, shape: Shape, allowed: numbers.Range, is_alone: bool
    ) -> Iterator[Alternative]:
        """A rule's minus sign would be lost to another number's terminal, so it must be alone."""
        if (terminal := numbers.terminal(allowed)) is None:
            return
        if is_alone and not numbers.is_said(allowed) and (rule := numbers.remainder_rule(allowed)):
            yield [self._rules.leaf(rule, is_rule=True)]
        else:
            shape.is_loose |= not numbers.is_said(allowed)
            yield [self._rules.leaf(terminal)]

    def _string(self, shape: Shape, inside: Terminal, but: Sequence[str] = ()) -> str:
        shape.is_loose |= not inside.is_exact
        if not but:
            return self._in_string(f'"\\"" ({inside.lark}) "\\""', inside.lark)
        # Only with the exceptions outermost can llguidance allow most tokens without trying each.
        exceptions = strings.one_of(but)
        return self._rules.leaf(f'("\\"" ({inside.lark}) "\\"") & ~("\\"" {exceptions} "\\"")')

    def _in_string(self, definition: str, characters: str) -> str:
        """A terminal, of which the part `characters` may have decoys."""
        name = self._rules.leaf(definition)
        if name not in self._with_decoys:
            self._with_decoys[name] = definition.replace(characters, decoys.in_string(characters))
        return name

    def _one_of(self, values: list[Any]) -> str:
        """A terminal for the spellings of these scalars."""
        texts = dict.fromkeys(value for value in values if isinstance(value, str))
        is_terse = self._style.is_terse or sum(map(len, texts)) > _MAX_ESCAPABLE
        pieces = [
            _PIECES.findall(text) if is_terse else [("", char) for char in text] for text in texts
        ]
        names = {
            char: self._in_string(f"/{spell_char(char)}/", spell_char(char))
            for char in dict.fromkeys(char for text in pieces for _, char in text if char)
        }
        inside = (" ".join(names.get(char) or f'"{plain}"' for plain, char in t) for t in pieces)
        options = [f'"\\"" {text} "\\""' for text in inside]
        others = (value for value in values if not isinstance(value, str))
        spellings = (spelling for value in others for spelling in scalars.spellings(value))
        options += dict.fromkeys(map(json.dumps, spellings))
        return self._rules.leaf(" | ".join(options), parts=list(names.values()))

    def _literal(self, value: Any) -> Alternative:
        if isinstance(value, dict):
            ends = "{}"
            items = [[*self._key(key), *self._literal(item)] for key, item in value.items()]
        elif isinstance(value, list):
            ends, items = "[]", list(map(self._literal, value))
        else:
            return [self._one_of([value])]
        inside = [symbol for item in items for symbol in (self._comma, *item)][1:]
        return [self._open[ends[0]], *inside, self._close[ends[1]]]

    def _key(self, key: str) -> Alternative:
        return [self._one_of([key]), self._colon]

    # Arrays.

    def _array(self, shape: Shape, branch: Branch) -> Iterator[Alternative]:
        least, most = scalars.counts(branch, "Items")
        containers = [schema for schema in branch if "contains" in schema]
        least = max([least, *(schema.get("minContains", 1) for schema in containers)])
        length = max((len(schema.get("prefixItems", ())) for schema in branch), default=0)
        items = [self._shape([_item(schema, n) for schema in branch]) for n in range(length + 1)]
        are_unique = any(schema.get("uniqueItems") for schema in branch)
        if are_unique and (choices := self._count_values(items[-1])) is not None:
            most = length + choices if most is None else min(most, length + choices)
        if most is not None and most < least:
            return
        named: dict[str | int, Shape] = dict(enumerate(items[:-1]))
        parts = Parts(named, items[-1:], [0] * bool(least), are_unique, max(length, least, 1), most)
        shape.arrays.append(parts)
        opener, closer, rest = self._open["["], self._close["]"], items[-1].rule

        if len(containers) == 1 and most is None and not length:
            wanted = containers[0]
            if least == wanted.get("minContains", 1) > 0 and "maxContains" not in wanted:
                hit = self._shape([*items[0].schemas, wanted["contains"]])
                parts.others.append(hit)
                first = self._rules.add([Repeated(self._rules.add([rest, self._comma])), hit.rule])
                further = self._more(first, least - 1, least - 1)
                yield [opener, first, further, self._more(rest), closer]
                return
        shape.is_loose |= bool(containers)

        if not least:
            yield [opener, self._mark("", "]", "")]
        tail = self._run(rest, least - length, None if most is None else most - length)
        for n in reversed(range(length if most is None else min(length, most))):
            ending: list[Alternative] = [[items[n].rule]] if n + 1 >= least else []
            tail = self._rules.add(*ending, [items[n].rule, self._comma, tail])
        yield [opener, tail, closer]

    def _more(self, item: str, least: int = 0, most: int | None = None) -> Repeated:
        return Repeated(self._rules.add([self._comma, item]), least, most)

    def _run(self, item: str, least: int, most: int | None) -> str:
        """One or more of `item`, between commas."""
        if most is not None and most < 1:
            return self._rules.add()
        more = self._more(item, max(0, least - 1), None if most is None else most - 1)
        return self._rules.add([item, more])

    def _count_values(self, shape: Shape) -> int | None:
        """At most how many values `shape` has, if they are listed."""
        lists = list(map(_listed, self._expander.expand(shape.schemas).options))
        if None in lists:
            return None
        return len({canonical(value) for listed in lists for value in listed or ()})

    # Objects.

    def _object(self, shape: Shape, branch: Branch, is_alone: bool) -> Iterator[Alternative]:
        """A decoy would take back a comma that another branch needs, so it must be alone."""
        required = dict.fromkeys(name for schema in branch for name in schema.get("required", ()))
        maps = [schema["properties"] for schema in branch if "properties" in schema]
        ordered = {name: None for names in maps if not isinstance(names, Implied) for name in names}
        ordered |= dict.fromkeys([n for n in required if n not in ordered][members.MAX_UNORDERED :])
        names = list(ordered | required | {name: None for names in maps for name in names})
        name_rules = [schema["propertyNames"] for schema in branch if "propertyNames" in schema]
        if name_rules:
            names = list(filter(self._document.validator({"allOf": name_rules}).is_valid, names))
        least, most = scalars.counts(branch, "Properties")
        if required.keys() - names or (most is not None and most < max(least, len(required))):
            return
        parts = Parts(required=list(required), settled=max(least, 1), most=most)
        shape.objects.append(parts)
        named = []
        for name in names:
            value = parts.named[name] = self._shape([*self._schemas_for(branch, name)])
            rule = self._rules.add([*self._key(name), value.rule])
            named.append(Member(rule, name in required, name in ordered))
        free = self._rules.add()
        is_open = self._extra_keys or _invites_keys(branch) or least > len(names)
        for key, value in self._free_members(shape, branch, names, name_rules) if is_open else ():
            self._rules.extend(free, [self._string(shape, key, names), self._colon, value.rule])
            parts.others.append(value)
        unplaced = sum(not (member.is_required and member.is_ordered) for member in named)
        self.keys_may_repeat |= bool(parts.others) or unplaced > members.MAX_MARKED

        if not least and not required:
            yield [self._open["{"], self._mark("", "}", "")]
        # From here on they count the members that are not required.
        least = least - len(required) if least > max(1, len(required)) else 0
        if most is not None:
            most = most - len(required) if parts.others or most < len(names) else None
        if max(least, most or 0) > members.MAX_COUNTED:
            least, most, shape.is_loose = 0, None, True
        decoy = self._decoy if is_alone else None
        inside = Members(self._comma, self._close["}"], named, free, least, most, decoy)
        yield [self._open["{"], self._rules.add_members(inside)]

    def _schemas_for(self, branch: Branch, name: str) -> Iterator[Schema]:
        for schema in branch:
            found = [
                value
                for pattern, value in schema.get("patternProperties", {}).items()
                if self._document.search(pattern, name)
            ]
            if name in schema.get("properties", ()):
                found.append(schema["properties"][name])
            yield from found or [schema.get("additionalProperties", True)]

    def _free_members(
        self, shape: Shape, branch: Branch, names: list[str], name_rules: list[Schema]
    ) -> Iterator[tuple[Terminal, Shape]]:
        """The keys that are not in `names`: for each pattern, and then for none."""
        patterns = list(dict.fromkeys(p for s in branch for p in s.get("patternProperties", ())))
        keys = {p: strings.of_pattern(self._document.patterns[p]) for p in patterns}
        # A key may match several patterns, and is then held to one of them only.
        shape.is_loose |= len(patterns) > 1 or not all(key.is_exact for key in keys.values())
        limits = []
        if name_rules:
            if (allowed := self._names(name_rules)) is None:
                return
            limits.append(allowed)
        for pattern in (*patterns, None):
            values = [_member(schema, pattern) for schema in branch]
            if any(value is False for value in values):
                continue
            if pattern is None:
                others = [Terminal(f"~({k.lark})", True) for k in keys.values() if k.is_exact]
                key = scalars.intersection([*(limits or [_ANY_KEY]), *others])
            else:
                key = scalars.intersection([keys[pattern], *limits])
            if key and key != _ANY_KEY and names:
                is_left = has_match(f"({key.lark}) & ~{strings.one_of(names)}")
                key = None if is_left is False else key
            if key:
                yield key, self._shape(values)

    def _names(self, name_rules: list[Schema]) -> Terminal | None:
        branches, is_exact = self._expander.expand([*name_rules, _A_STRING])
        options = []
        for branch in branches:
            if (listed := _listed(branch)) is None:
                options.append(scalars.string(self._document, branch))
            elif texts := scalars.fitting(self._document, branch, listed):
                options.append(Terminal(strings.one_of(texts), True))
        if not (found := list(filter(None, options))):
            return None
        lark = " | ".join(f"({option.lark})" for option in found)
        return Terminal(lark, is_exact and all(option.is_exact for option in found))

    # When all shapes are known.

    def _why_unsatisfiable(self, productive: set[str]) -> str:
        shape, seen = self.root, set()
        path: list[str | int] = []
        while shape not in seen:
            seen.add(shape)
            for parts in (*shape.objects, *shape.arrays)[:1]:
                for step in parts.required:
                    child = parts.named.get(step) or parts.others[0]
                    if child.rule not in productive:
                        if child in seen:
                            return f"unsatisfiable: {pointer([*path, step])} must nest without end"
                        shape = child
                        path.append(step)
                        break
        branch = next(iter(self._expander.expand(shape.schemas).options), None) or shape.schemas
        keywords = dict.fromkeys(k for schema in branch if isinstance(schema, dict) for k in schema)
        where = f" at {pointer(path)}" if path else ""
        return f"unsatisfiable: no value{where} is valid under {', '.join(keywords) or '`false`'}"


_INVITATIONS = {"additionalProperties", "patternProperties", "propertyNames"}
_A_STRING = {"type": ["string"]}
_ANY_KEY = Terminal(strings.of_length(0, None), True)


def _listed(branch: Branch) -> list[Any] | None:
    return next((values for values in map(listed_values, branch) if values is not None), None)


def _invites_keys(branch: Branch) -> bool:
    """Whether it lists no keys, or says something of those that it does not list."""
    if any(schema.keys() & _INVITATIONS for schema in branch):
        return True
    return all(isinstance(schema.get("properties", Implied()), Implied) for schema in branch)


def _item(schema: dict[str, Any], index: int) -> Schema:
    prefix = schema.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def _member(schema: dict[str, Any], pattern: str | None) -> Schema:
    """What `schema` is sure to ask of the value of a free key that matches `pattern`, or none."""
    own = schema.get("patternProperties")
    if pattern is not None and own:
        return own.get(pattern, True)
    return schema.get("additionalProperties", True)

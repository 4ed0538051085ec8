"""Multiplying a schema's logic out: from `allOf`, `anyOf`, `not`, `if` and the like, to branches.

A branch is a list of schemas whose own keywords must all hold. Together the branches allow all that
the schema does. They allow more where a keyword has no such form or there would be too many, and
are then marked as not exact.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_aici.generation.schema.dialects import TYPES, Document, Schema

# Each branch that is alive costs time in every mask. The limits are on one `anyOf`, on the
# product of several, and on the product with conditions.
_MAX_BRANCHES = 4000
_MAX_UNION_BRANCHES = 256
_MAX_CONDITION_BRANCHES = 24

_ONLY_LOGIC = {"allOf", "anyOf", "oneOf", "$ref", "if", "then", "else"}
_IN_PLACE = _ONLY_LOGIC | {"dependentSchemas"}
# A bound's type, its opposite, and what to add to its value.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}

Branch = list[dict[str, Any]]


class Implied(dict[str, Schema]):
    """`properties` that were made here, and so neither order an object's keys nor close it."""


class Branches(NamedTuple):
    options: list[Branch]
    is_exact: bool


def types_of(branch: Branch) -> set[str]:
    """`integer` is in it wherever `number` is."""
    types = set(TYPES)
    for schema in branch:
        if (named := schema.get("type")) is not None:
            types &= {*named, "integer"} if "number" in named else set(named)
    return types


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def canonical(value: Any) -> Any:
    """Equal for the values that JSON Schema calls equal: `1` and `1.0`, but not `true`."""
    if isinstance(value, dict):
        return frozenset((key, canonical(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(canonical, value))
    return (bool, value) if isinstance(value, bool) else value


def excluded(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema under `not`, if it is one that a string's terminal can leave out by itself."""
    inner = schema.get("not")
    is_simple = isinstance(inner, dict) and len(inner) == 1
    return inner if is_simple and inner.keys() & {"enum", "const", "pattern"} else None  # type: ignore[union-attr]


class Expander:
    """Schemas are told apart by identity, so those that are made here are made once."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._negations: dict[int, tuple[Schema, Schema]] = {}
        self._expanded: dict[int, tuple[Schema, Branches]] = {}
        self._open: set[int] = set()

    def expand(self, schemas: Sequence[Schema]) -> Branches:
        result = Branches([[]], True)
        for schema in schemas:
            result = _both(result, self._expand(schema), _MAX_UNION_BRANCHES)
        return result

    def _expand(self, schema: Schema | None) -> Branches:
        if isinstance(schema, bool):
            return Branches([[]] * schema, True)
        if schema is None or id(schema) in self._open:
            return Branches([[]], False)
        if id(schema) not in self._expanded:
            self._open.add(id(schema))
            self._expanded[id(schema)] = schema, self._multiply(schema)
            self._open.remove(id(schema))
        return self._expanded[id(schema)][1]

    def _multiply(self, schema: dict[str, Any]) -> Branches:
        own = Branches([[] if schema.keys() <= _ONLY_LOGIC else [schema]], True)
        result = Branches([[]], True) if "properties" in schema else own
        # In the schema's order, which is the order of the keys.
        for keyword, value in schema.items():
            if keyword == "properties":
                factor = own
            elif keyword == "$ref":
                factor = self._expand(self._document.target(value))
            elif keyword == "allOf":
                factor = self.expand(value)
            elif keyword == "anyOf":
                factor = _either([self._expand(option) for option in value])
            elif keyword == "oneOf":
                factor = self._exactly_one(value)
            else:
                continue
            result = _both(result, factor, _MAX_UNION_BRANCHES)
        for condition in self._conditions(schema):
            result = _both(result, condition, _MAX_CONDITION_BRANCHES)
        return result

    def _conditions(self, schema: dict[str, Any]) -> Iterator[Branches]:
        if "not" in schema and not excluded(schema):
            yield self._expand(self._opposite(schema["not"]))
        if "if" in schema and schema.keys() & {"then", "else"}:
            test = schema["if"]
            if isinstance(test, dict) and "properties" in test:
                test = test | {"properties": Implied(test["properties"])}
            then = self.expand([test, schema.get("then", True)])
            yield _either([then, self.expand([self._not(schema["if"]), schema.get("else", True)])])
        needs = [
            (k, {"required": names}) for k, names in schema.get("dependentRequired", {}).items()
        ]
        for key, need in [*needs, *schema.get("dependentSchemas", {}).items()]:
            present = self.expand([{"type": ["object"], "required": [key]}, need])
            yield _either([self._expand({"properties": Implied({key: False})}), present])
        for keyword, keeper in _UNEVALUATED.items():
            if keyword in schema:
                yield self._unevaluated(schema, keyword, *keeper)

    def _exactly_one(self, options: list[Schema]) -> Branches:
        expanded = [self._expand(option) for option in options]
        if _are_apart([[self._tags(branch) for branch in part.options] for part in expanded]):
            return _either(expanded)
        # Options that only ask for keys are told apart by masks. The check does the others.
        for n, option in enumerate(options[:_MAX_CONDITION_BRANCHES]):
            if isinstance(option, dict) and option.keys() == {"required"}:
                without = self._expand(self._not(option))
                for other in {*range(len(options))} - {n}:
                    expanded[other] = _both(expanded[other], without, 4)
        return Branches(_either(expanded).options, False)

    def _tags(self, branch: Branch) -> "_Tags":
        required = {name for schema in branch for name in schema.get("required", ())}
        values: dict[str | None, list[Any]] = {}
        for schema in branch:
            if (listed := listed_values(schema)) is not None:
                values[None] = listed
            for name in required & schema.get("properties", {}).keys():
                options = self._expand(schema["properties"][name]).options
                for part in options[0] if len(options) == 1 else ():
                    if (listed := listed_values(part)) is not None:
                        values[name] = listed
        return _Tags(types_of(branch), values)

    def _unevaluated(
        self, schema: dict[str, Any], keyword: str, named: str, rest: str, other: str
    ) -> Branches:
        """Give `keyword` the keys or items that nothing near it could have evaluated."""
        near = list(self._in_place(schema, set()))
        if any(part is None or part.keys() & {rest, other} for part in near) or any(
            keyword in part for part in near[1:] if part
        ):
            return Branches([[]], rest in schema)
        lists = [part[named] for part in near if part and named in part]
        if named == "properties":
            skipped: Any = Implied({name: True for names in lists for name in names})
        else:
            skipped = [True] * max(map(len, lists), default=0)
        is_certain = not any(part.keys() & _IN_PLACE - {"allOf", "$ref"} for part in near if part)
        bound = {rest: schema[keyword]} | ({named: skipped} if skipped else {})
        return Branches([[bound]], is_certain)

    def _in_place(self, schema: Schema | None, seen: set[int]) -> Iterator[dict[str, Any] | None]:
        if isinstance(schema, bool) or id(schema) in seen:
            return
        seen.add(id(schema))
        yield schema
        for keyword, value in (schema or {}).items():
            if keyword in _IN_PLACE:
                if keyword == "$ref":
                    value = self._document.target(value)
                elif keyword == "dependentSchemas":
                    value = list(value.values())
                for part in value if isinstance(value, list) else [value]:
                    yield from self._in_place(part, seen)

    def _not(self, schema: Schema) -> Schema:
        return self._negations.setdefault(id(schema), (schema, {"not": schema}))[1]

    def _opposite(self, schema: Schema) -> Schema | None:
        """The ways to fail `schema`, or None if one of them cannot be said."""
        if isinstance(schema, bool):
            return not schema
        ways: list[Schema] = []
        for keyword, value in schema.items():
            if keyword in _OPPOSITES:
                kind, opposite, shift = _OPPOSITES[keyword]
                if not shift or value + shift >= 0:
                    ways.append({"type": [kind], opposite: value + shift})
            elif keyword in ("enum", "const", "pattern"):
                ways.append({"not": {keyword: value}})
            elif keyword == "type" and ("integer" not in value or "number" in value):
                others = [kind for kind in TYPES if kind not in types_of([schema])]
                ways.append(bool(others) and {"type": others})
            elif keyword == "required":
                ways += [
                    {"type": ["object"], "properties": Implied({name: False})} for name in value
                ]
            elif keyword == "properties":
                for name, part in value.items():
                    failing = Implied({name: self._not(part)})
                    ways.append({"type": ["object"], "required": [name], "properties": failing})
            elif keyword == "allOf":
                ways += map(self._not, value)
            elif keyword == "anyOf":
                ways.append({"allOf": list(map(self._not, value))})
            elif keyword == "not":
                ways.append(value)
            elif keyword == "$ref" and (target := self._document.target(value)) is not None:
                ways.append(self._not(target))
            else:
                return None
        return bool(ways) and {"anyOf": ways}


# For each: the keyword that names some keys or items, the one for the rest, and one more that may
# evaluate any of them.
_UNEVALUATED = {
    "unevaluatedProperties": ("properties", "additionalProperties", "patternProperties"),
    "unevaluatedItems": ("prefixItems", "items", "contains"),
}


class _Tags(NamedTuple):
    types: set[str]
    values: dict[str | None, list[Any]]  # that required keys are limited to, or the value itself


def _are_apart(options: list[list[_Tags]]) -> bool:
    """Whether it is plain that no value fits two options: by its type, itself, or a tag in it."""
    for kind in TYPES:
        rivals = [
            (n, tags) for n, part in enumerate(options) for tags in part if kind in tags.types
        ]
        if len({n for n, _ in rivals}) > 1:
            keys = rivals[0][1].values if kind == "object" else [None]
            if not any(_is_told_by(key, rivals) for key in keys):
                return False
    return True


def _is_told_by(key: str | None, rivals: list[tuple[int, _Tags]]) -> bool:
    owners: dict[Any, int] = {}
    return all(
        key in tags.values
        and all(owners.setdefault(canonical(v), n) == n for v in tags.values[key])
        for n, tags in rivals
    )


def _either(parts: list[Branches]) -> Branches:
    options = {tuple(map(id, branch)): branch for part in parts for branch in part.options}
    if len(options) > _MAX_BRANCHES:
        return Branches([[]], False)
    return Branches(list(options.values()), all(part.is_exact for part in parts))


def _both(a: Branches, b: Branches, limit: int) -> Branches:
    if len(a.options) * len(b.options) > max(limit, len(a.options), len(b.options)):
        # `b` is left to the check, but the keys that it names must still be there to write.
        parts = (schema for branch in b.options for schema in branch)
        names = (name for s in parts for name in (*s.get("properties", ()), *s.get("required", ())))
        keys = [{"properties": named}] if (named := Implied.fromkeys(names, True)) else []
        return Branches([branch + keys for branch in a.options], False)
    joined = (list({id(s): s for s in x + y}.values()) for x in a.options for y in b.options)
    return Branches([branch for branch in joined if types_of(branch)], a.is_exact and b.is_exact)

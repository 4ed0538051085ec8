"""Reading a JSON Schema of any draft, or of OpenAPI, and respelling it in draft 2020-12.

The result asserts what the original does, and has no annotations. Each reference leads to an entry
of the root's `$defs`, or to a standard meta-schema. Nothing is fetched.
"""

import difflib
import re
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from vllm_aici import isolation
from vllm_aici.generation.regexes import syntax, terminals
from vllm_aici.generation.schema.scanner import pointer

Schema = dict[str, Any] | bool

MAX_DEPTH = 100  # of the schema's own arrays and objects
MAX_SUBSCHEMAS = 12_000  # that are in use
QUOTE = "x-quote"  # a string that is a verbatim span of this keyword's text, or of one of its texts
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_ONE_SCHEMA = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_COUNTS = {
    f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ASSERTIONS = {
    *(_ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _REFERENCES | _COUNTS | _BOUNDS),
    *("type", "enum", "const", "required", "uniqueItems", "pattern", "format", QUOTE),
    *("dependencies", "dependentRequired"),
}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment", "$defs"),
    *("definitions", "title", "description", "default", "examples", "example", "nullable"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
}

_Kind = Literal["schema", "names", "data"]
_KINDS: dict[Any, _Kind] = {
    **dict.fromkeys(("enum", "const", "default", "examples"), "data"),
    **dict.fromkeys((*_SCHEMA_MAPS, "$defs", "definitions", "dependencies"), "names"),
}
_WITHIN: dict[_Kind, _Kind] = {"names": "schema", "data": "data"}

_BY_LOWER_CASE = {keyword.lower(): keyword for keyword in _ASSERTIONS}
_META_SCHEMA = re.compile(r"https?://json-schema\.org/draft")
FORMATS = frozenset(jsonschema_rs.known_formats(jsonschema_rs.Draft202012))


def bad_schema(cause: str) -> RuntimeError:
    return RuntimeError(f"bad JSON Schema: {cause}")


def too_deep() -> RuntimeError:
    return bad_schema(f"it is nested deeper than the limit of {MAX_DEPTH}")


class _Place(NamedTuple):
    schema: Any
    path: str
    base: str  # the URI that its references are relative to


# For each dynamic anchor, the outermost resource on the way here that has it.
_Scope = frozenset[tuple[str, str]]


class Document:
    def __init__(self, source: Any) -> None:
        self.warnings: list[str] = []
        self.patterns: dict[str, syntax.Node] = {}  # by their spelling in the result
        self.definitions: dict[str, Schema] = {}
        self.origins: dict[str, str] = {}  # the path of each definition in the source

        declared = str(source.get("$schema", "")) if isinstance(source, dict) else ""
        self._is_old = bool(re.search(r"draft-0[3-7]", declared))
        self._reads_id = not re.search(r"draft-0[67]|draft/20", declared)
        self._seems_old = not declared and isinstance(source, dict) and "definitions" in source

        self._searches: dict[str, jsonschema_rs.Validator] = {}
        self._places: dict[str, _Place] = {}  # by path
        self._named: dict[str, _Place] = {}  # by URI
        self._dynamic: dict[str, set[str]] = {}  # the dynamic anchors of each resource
        self._index(source, "#", "https://schema.invalid/", 0, "schema")

        self._count = 0
        self._references: dict[tuple[str, _Scope], str] = {}
        self._waiting: list[tuple[str, _Place, _Scope]] = []
        self.root = self._convert(source, "#", frozenset())
        while self._waiting:
            name, place, scope = self._waiting.pop()
            self.definitions[name] = self._convert(place.schema, place.path, scope)

    def target(self, reference: str) -> Schema | None:
        """None for a meta-schema, which only the validator knows."""
        return self.definitions.get(reference.removeprefix("#/$defs/"))

    def validator(self, schema: Schema) -> jsonschema_rs.Validator:
        """For the root, a part of it, or a schema made of parts."""
        refers = bool(self.definitions) and "#/$defs/" in repr(schema)
        whole = {"allOf": [schema], "$defs": self.definitions if refers else {}}
        try:
            return jsonschema_rs.Draft202012Validator(whole, validate_formats=True, offline=True)
        except jsonschema_rs.ValidationError as error:
            path = error.instance_path
            origin = self.origins[str(path[1])] if path[:1] == ["$defs"] else "#"
            raise bad_schema(f"at {origin}{pointer(path[2:])}: {error.message[:200]}") from None

    def search(self, pattern: str, text: str) -> bool:
        if pattern not in self._searches:
            self._searches[pattern] = self.validator({"pattern": pattern})
        return self._searches[pattern].is_valid(text)

    def _index(self, value: Any, path: str, base: str, depth: int, kind: _Kind) -> None:
        """A reference may lead into any keyword, known or not, but an id in data names nothing."""
        if isinstance(value, dict) and kind == "schema":
            base = self._identify(value, path, base)
        self._places[path] = _Place(value, path, base)
        if path == "#":
            self._named[base] = self._places[path]
        if not isinstance(value, dict | list):
            return
        if depth >= MAX_DEPTH:
            raise too_deep()
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list | bool):
                inner = _KINDS.get(key, "schema") if kind == "schema" else _WITHIN[kind]
                self._index(child, path + pointer([key]), base, depth + 1, inner)

    def _identify(self, schema: dict[str, Any], path: str, base: str) -> str:
        own = schema.get("$id", schema.get("id") if self._reads_id else None)
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if "$ref" in schema and (self._is_old or self._seems_old) and path != "#":
            own = None
        if isinstance(own, str):
            base, fragment = _resolve(base, own)
            anchors.append(fragment or None)
            self._named.setdefault(base, _Place(schema, path, base))
        if schema.get("$recursiveAnchor") is True:
            anchors[1] = ""
        if isinstance(anchors[1], str):
            self._dynamic.setdefault(base, set()).add(anchors[1])
        for anchor in anchors:
            if isinstance(anchor, str):
                self._named.setdefault(f"{base}#{anchor}", _Place(schema, path, base))
        return base

    def _convert(self, schema: Any, path: str, scope: _Scope) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise bad_schema(f"{path} must be an object or a boolean")
        self._count += 1
        if self._count > MAX_SUBSCHEMAS:
            raise bad_schema(f"it has more than the limit of {MAX_SUBSCHEMAS} subschemas")
        base = self._places[path].base
        scope |= {(name, base) for name in self._dynamic.get(base, set()) - dict(scope).keys()}
        if self._is_old and "$ref" in schema:
            if ignored := sorted(schema.keys() & _ASSERTIONS - {"$ref"}):
                self.warnings.append(
                    f"{ignored[0]!r} at {path} is ignored beside $ref in its draft"
                )
            schema = {"$ref": schema["$ref"]}

        result: dict[str, Any] = {}
        for keyword, value in schema.items():
            here = path + pointer([keyword])
            if keyword in _REFERENCES:
                reference = {"$ref": self._refer(keyword, value, here, base, scope)}
                result.setdefault("allOf", []).append(reference)
            elif keyword == "allOf":
                result.setdefault("allOf", []).extend(self._list(value, here, scope))
            elif keyword in _ASSERTIONS:
                result |= self._assertion(schema, keyword, here, scope)
            elif keyword not in _ANNOTATIONS:
                self._warn_of_near_miss(keyword, path)
        for bound in ("minimum", "maximum"):
            if schema.get(exclusive := f"exclusive{bound.title()}") is True and bound in result:
                result[exclusive] = result.pop(bound)
        if schema.get("nullable") is True:
            return {"anyOf": [result, {"type": ["null"]}]}
        return result

    def _assertion(
        self, schema: dict[str, Any], keyword: str, path: str, scope: _Scope
    ) -> dict[str, Any]:
        value = schema[keyword]
        match keyword:
            case "items" if isinstance(value, list):
                return {"prefixItems": self._list(value, path, scope)} if value else {}
            case "additionalItems":
                is_tuple = isinstance(schema.get("items"), list)
                return {"items": self._convert(value, path, scope)} if is_tuple else {}
            case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool):
                return {}
            case "type":
                return {keyword: _unique(value if isinstance(value, list) else [value], path)}
            case "required":
                return {keyword: _unique(value, path)}
            case "pattern":
                return {keyword: self._pattern(value, path)}
            case "format":
                return {keyword: value} if _expect(value, str, path) in FORMATS else {}
            case "dependencies":
                entries = _expect(value, dict, path).items()
                lists = {k: _unique(v, path) for k, v in entries if isinstance(v, list)}
                others = self._map({k: v for k, v in entries if k not in lists}, path, scope)
                return {"dependentRequired": lists, "dependentSchemas": others}
            case "patternProperties":
                entries = self._map(value, path, scope).items()
                return {keyword: {self._pattern(key, path): child for key, child in entries}}
        if keyword in _ONE_SCHEMA:
            value = self._convert(value, path, scope)
        elif keyword in _SCHEMA_LISTS:
            value = self._list(value, path, scope)
        elif keyword in _SCHEMA_MAPS:
            value = self._map(value, path, scope)
        elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
            value = int(value)
        elif keyword == QUOTE:
            value = _unique(value if isinstance(value, list) else [value], path)
        return {keyword: value}

    def _list(self, schemas: Any, path: str, scope: _Scope) -> list[Schema]:
        numbered = enumerate(_expect(schemas, list, path))
        return [self._convert(schema, f"{path}/{n}", scope) for n, schema in numbered]

    def _map(self, schemas: Any, path: str, scope: _Scope) -> dict[str, Schema]:
        named = _expect(schemas, dict, path).items()
        return {key: self._convert(schema, path + pointer([key]), scope) for key, schema in named}

    def _pattern(self, pattern: Any, path: str) -> str:
        try:
            tree = syntax.parse(_expect(pattern, str, path), ecma=True)
        except ValueError as error:
            raise bad_schema(f"the pattern {pattern[:100]!r} at {path}: {error}") from None
        # People write patterns for their own language, of which the validator takes only some.
        spelling = pattern
        try:
            self.search(pattern, "")
        except RuntimeError:
            spelling = terminals.backtracking(tree)
        self.patterns[spelling] = tree
        return spelling

    def _refer(self, keyword: str, reference: Any, path: str, base: str, scope: _Scope) -> str:
        resource, fragment = _resolve(base, _expect(reference, str, path))
        if keyword != "$ref" and fragment in self._dynamic.get(resource, ()):
            resource = dict(scope).get(fragment, resource)
        place = self._find(resource, fragment)
        if place is None and reference.startswith("#"):
            # Generated schemas give every part an id, and still mean the document's root.
            place = self._find(self._places["#"].base, fragment)
        if place is None:
            if _META_SCHEMA.match(resource):
                return f"{resource}#{fragment}"
            elsewhere = "is to another document, which is never fetched"
            cause = "leads nowhere" if resource in self._named else elsewhere
            raise bad_schema(f"the reference {reference[:200]!r} at {path} {cause}")
        if (place.path, scope) not in self._references:
            name = self._references[place.path, scope] = str(len(self._references))
            self.origins[name] = place.path
            self._waiting.append((name, place, scope))
        return f"#/$defs/{self._references[place.path, scope]}"

    def _find(self, resource: str, fragment: str) -> _Place | None:
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{resource}#{fragment}")
        root = self._named.get(resource)
        return root and self._places.get(root.path + fragment)

    def _warn_of_near_miss(self, keyword: str, path: str) -> None:
        if keyword == "x-guidance":
            self.warnings.append(f"'x-guidance' at {path} is ignored")
        elif len(self.warnings) < 20 and len(keyword) < 30 and (meant := _near_miss(keyword)):
            self.warnings.append(f"{keyword!r} at {path} is ignored: did you mean {meant!r}?")


@isolation.salted_cache(256)
def _near_miss(word: str) -> str | None:
    if word.startswith("x-"):
        return None
    close = difflib.get_close_matches(word.lower(), _BY_LOWER_CASE, 1, 0.84)
    return _BY_LOWER_CASE[close[0]] if close else None


def _resolve(base: str, reference: str) -> tuple[str, str]:
    """The resource and the fragment. `urljoin` knows no `urn:`."""
    address, _, fragment = reference.partition("#")
    try:
        return urldefrag(urljoin(base, address)).url if address else base, unquote(fragment)
    except ValueError:
        return address, unquote(fragment)


def _expect(value: Any, kind: type, path: str) -> Any:
    if not isinstance(value, kind):
        wanted = {"str": "a string", "list": "an array", "dict": "an object"}[kind.__name__]
        raise bad_schema(f"{path} must be {wanted}")
    return value


def _unique(names: Any, path: str) -> list[str]:
    names = _expect(names, list, path)
    return list(dict.fromkeys(_expect(name, str, f"{path}/{n}") for n, name in enumerate(names)))

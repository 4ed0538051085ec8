"""The bundled grammars. They are read on import, because the jail has no files."""

import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal, NamedTuple

from vllm_aici.generation.schema import compile_schema

XML_ELEMENTS = (
    *("root", "data", "list", "item", "entry", "record", "name", "value", "title", "text"),
    *("description", "author", "date", "note", "message", "from", "to", "body", "result"),
)


class Bundled(NamedTuple):
    dialect: Literal["lark", "yacc"]
    source: str


_SOURCES = {
    file.name: file.read_text(encoding="utf-8")
    for file in (files(__name__) / "texts").iterdir()
    if file.name.endswith((".lark", ".y", ".json"))
}
NAMES = sorted(filename.partition(".")[0] for filename in _SOURCES)


def bundled(name: str, xml_elements: Sequence[str] | None = None) -> Bundled:
    """One of `NAMES`. A grammar can match end tags to start tags only for known element names."""
    if name not in NAMES:
        raise ValueError(f"there is no bundled grammar {name!r}: use one of {', '.join(NAMES)}")
    if source := _SOURCES.get(f"{name}.y"):
        return Bundled("yacc", source)
    if source := _SOURCES.get(f"{name}.json"):
        return Bundled("lark", compile_schema(source, "flexible").lark)
    source = _SOURCES[f"{name}.lark"]
    if name == "xml":
        source += _element_rule(XML_ELEMENTS if xml_elements is None else xml_elements)
    return Bundled("lark", source)


def _element_rule(names: Sequence[str]) -> str:
    if not names:
        raise ValueError("the list of XML elements is empty")
    for name in names:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name):
            raise ValueError(f"{name!r} is not an XML element name")
    forms = (f'"<{name}" attributes ("/>" | ">" content "</{name}>")' for name in names)
    return "element: " + "\n       | ".join(forms)

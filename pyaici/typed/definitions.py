"""Finds the source of a function or a class, and the outside names that it uses."""

import ast
import inspect
import linecache
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pyaici.errors import ShippingError

Node = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_INSTALLED = ("site-packages", "dist-packages")
_OURS = ("pyaici", "vllm_aici")


def is_users(module: ModuleType | None) -> bool:
    """Whether its code has to be shipped, as it is neither Python's nor an installed package's."""
    if module is None or module.__name__ == "__main__":
        return True
    package = module.__name__.partition(".")[0]
    if package in _OURS or not (file := getattr(module, "__file__", None)):
        return False
    path = Path(file)
    is_pythons = package in sys.stdlib_module_names and (
        path.is_relative_to(sysconfig.get_path("stdlib")) or path.suffix != ".py"
    )
    return not is_pythons and not set(path.parts) & set(_INSTALLED)


@dataclass
class Definition:
    filename: str
    lines: list[str]  # of the whole file
    node: Node
    lazy_annotations: bool

    @classmethod
    def of(cls, target: Any) -> "Definition":
        """Raises `ShippingError` unless a `def` or `class` statement made `target`."""
        for filename, lines, first in _places(target):
            try:
                tree = _parse("".join(lines))
            except SyntaxError:
                continue
            found = [
                node
                for node in (tree.body if first is None else ast.walk(tree))
                if isinstance(node, Node)
                and node.name == target.__name__
                and isinstance(node, ast.ClassDef) == isinstance(target, type)
                and first in (None, _first_line(node))
            ]
            if found:
                futures = (n for n in tree.body if getattr(n, "module", "") == "__future__")
                lazy = any("annotations" in ast.unparse(future) for future in futures)
                return cls(filename, lines, found[-1], lazy)
        raise ShippingError(
            f"the source of {target.__qualname__} cannot be found: write it with `def` or `class`, "
            "in a file or a notebook cell"
        )

    @property
    def place(self) -> str:
        return f"{self.shown_filename}, line {self.node.lineno}"

    @property
    def shown_filename(self) -> str:
        """The server need not learn where the user keeps their files."""
        path = Path(self.filename)
        return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name

    def source(self, decorators: list[ast.expr]) -> tuple[int, str]:
        """A line's number, and the text from there, with these of the decorators."""
        first = _first_line(self.node)
        lines = self.lines[first - 1 : self.node.end_lineno]
        for dropped in set(self.node.decorator_list) - set(decorators):
            for number in range(dropped.lineno, (dropped.end_lineno or dropped.lineno) + 1):
                lines[number - first] = "\n"
        # Removing the indentation would change strings that span lines.
        if self.node.col_offset:
            return first - 1, "if True:\n" + "".join(lines)
        return first, "".join(lines)

    def outside_names(self, decorators: list[ast.expr]) -> tuple[list[str], list[str]]:
        """The names that it needs to be defined, and those that it needs only once it is used."""
        text = self.source(decorators)[1]
        try:
            names = set(_globals_in(symtable.symtable(text, self.filename, "exec")))
        except SyntaxError as error:
            raise ShippingError(f"{self.place} cannot stand alone: {error.msg}") from None
        tree = _parse(text)
        at_once = names & set(self._evaluated(tree))
        return sorted(at_once), sorted((names | set(_quoted_names(tree))) - at_once)

    def _evaluated(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Name):
            yield node.id
        for field, value in ast.iter_fields(node):
            is_code = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
            if (field == "body" and is_code) or (
                field in ("annotation", "returns") and self.lazy_annotations
            ):
                continue
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from self._evaluated(child)

    def attributes_of(self, name: str) -> set[tuple[str, ...]]:
        """Each chain of attributes that is read from `name`, and each beginning of one."""
        nodes = (node for node in ast.walk(self.node) if isinstance(node, ast.Attribute))
        chains = (tuple(ast.unparse(node).split(".")) for node in nodes)
        return {c[1:] for c in chains if c[0] == name and all(map(str.isidentifier, c))}


def _places(target: Any) -> Iterator[tuple[str, list[str], int | None]]:
    """Files that may hold it, each with its first line if that is known."""
    if code := getattr(target, "__code__", None):
        lines = linecache.getlines(code.co_filename, target.__globals__)
        yield code.co_filename, lines, code.co_firstlineno
        return
    try:
        lines, index = inspect.findsource(target)
        yield inspect.getsourcefile(target) or "", lines, index + 1
    except (OSError, TypeError):
        # A class does not know its notebook cell. Cells are cached with no time, newest last.
        if target.__module__ == "__main__":
            for filename, entry in reversed(list(linecache.cache.items())):
                if len(entry) == 4 and entry[1] is None:
                    yield filename, entry[2], None


@lru_cache(64)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _first_line(node: Node) -> int:
    return min(part.lineno for part in [node, *node.decorator_list])


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # A class body reads an outside name that it goes on to assign, as in `date: date`.
        is_outside = symbol.is_global() or table.get_type() != "function"
        if is_outside and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_in(child)


def _quoted_names(tree: ast.AST) -> Iterator[str]:
    """The names in annotations that are written as strings."""
    pending = [getattr(n, f, None) for n in ast.walk(tree) for f in ("annotation", "returns")]
    while pending:
        match pending.pop():
            case ast.Name(name):
                yield name
            case ast.Constant(str(text)):
                try:
                    pending.append(ast.parse(text, mode="eval").body)
                except SyntaxError:
                    continue
            case ast.Subscript(value, index) if ast.unparse(value).endswith("Literal"):
                pending.append(value)
            case ast.Subscript(value, ast.Tuple([index, *_])) if "Annotated" in ast.unparse(value):
                pending += [value, index]
            case ast.AST() as node if not isinstance(node, ast.Call):
                pending += ast.iter_child_nodes(node)

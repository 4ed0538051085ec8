#!/usr/bin/env python3
"""List the plugin's assumptions that a vLLM source tree breaks. Nothing is built or imported.

The assumptions are the plugin's imports from vLLM, the keywords that it calls them with, and the
members in vllm_internals.txt. The exit status is 1 if any is broken.
"""

import argparse
import ast
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parents[1] / "vllm_aici"
SOURCES = [PACKAGE / "plugin.py", *PACKAGE.glob("backends/vllm/**/*.py"), *PACKAGE.glob("api/*.py")]
OLDER_RELEASE = "0.35"
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Internal(NamedTuple):
    """An entry of vllm_internals.txt, whose first lines explain it."""

    owner: str
    marks: str
    name: str
    parameters: str | None  # unless it is no function


class Definition(NamedTuple):
    module: str
    node: ast.AST


def read_internals() -> list[Internal]:
    internals, owner = [], ""
    for line in Path(__file__).with_name("vllm_internals.txt").read_text().splitlines():
        if line.startswith(" "):
            for marks, name, listed in re.findall(r"([-+!]*)(\w+)(\(\S*\))?", line):
                internals.append(Internal(owner, marks, name, listed[1:-1] if listed else None))
        elif not line.startswith("#"):
            owner = f"vllm.{line}".replace(":", ".")
    return internals


class Tree:
    """Finds definitions in vLLM's source by their dotted names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.scope = functools.cache(self._read_scope)
        self.members = functools.cache(self._read_members)
        # A checkout has no such file, and counts as newer than any release.
        stamp = folder / "vllm/_version.py"
        release = rf"version = .{re.escape(OLDER_RELEASE)}\.\d+['\"+]"
        self.is_older = stamp.exists() and bool(re.search(release, stamp.read_text()))

    def find(self, path: str) -> Definition | None:
        module, _, name = path.rpartition(".")
        if self._file(path):
            return Definition(path, ast.Module([], []))
        owner = self.find(module) if module else None
        return self.member(owner, name) if owner else None

    def member(self, owner: Definition, name: str) -> Definition | None:
        if isinstance(owner.node, ast.ClassDef):
            return self.members(owner).get(name)
        found = self.scope(owner.module).get(name)
        return self.find(found) if isinstance(found, str) else found

    def _read_members(self, owner: Definition) -> dict[str, Definition]:
        """Of a class: its methods, its fields, what it sets on `self`, and what it inherits."""
        assert isinstance(owner.node, ast.ClassDef)
        found: dict[str, Definition] = {}
        for base in reversed(owner.node.bases):
            name = ast.unparse(base).partition("[")[0]
            parent = self.find(f"{owner.module}.{name}")
            if parent and parent != owner and isinstance(parent.node, ast.ClassDef):
                found |= self.members(parent)
        for node in ast.walk(owner.node):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    found.setdefault(name, Definition(owner.module, node))
        return found | {name: Definition(owner.module, n) for name, n in _bound(owner.node.body)}

    def _file(self, module: str) -> Path | None:
        base = self._folder / module.replace(".", "/")
        files = base / "__init__.py", base.with_suffix(".py")
        return next((file for file in files if file.is_file()), None)

    def _read_scope(self, module: str) -> dict[str, Definition | str]:
        """A module's names. One that it imports stands for a dotted name."""
        file = self._file(module)
        assert file is not None
        scope: dict[str, Definition | str] = {}
        for name, node in _bound(ast.parse(file.read_bytes()).body):
            if isinstance(node, ast.ImportFrom):
                parts = [*module.split("."), *[""] * (file.name == "__init__.py")]
                source = [*(parts[: -node.level] if node.level else ()), node.module]
                original = next(a.name for a in node.names if name == (a.asname or a.name))
                scope.setdefault(name, ".".join(filter(None, [*source, original])))
            else:
                scope[name] = Definition(module, node)
        return scope


def _bound(body: list[ast.stmt]) -> Iterator[tuple[str, ast.AST]]:
    for node in body:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, node
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name), *_]):
                yield name, node
            case ast.ImportFrom(names=aliases):
                yield from ((alias.asname or alias.name, node) for alias in aliases)
            case ast.If() | ast.Try():
                yield from _bound(node.orelse + node.body)


def _parameters(function: Function) -> list[str]:
    given = function.args
    found = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [each.arg for each in found if each and each.arg not in ("self", "cls")]


def broken_members(tree: Tree) -> Iterator[str]:
    for owner, marks, name, expected in read_internals():
        if ("+" if tree.is_older else "-") in marks:
            continue
        if tree.find(owner) is None:
            yield f"{owner} is gone"
        elif (found := tree.find(f"{owner}.{name}")) is None:
            yield f"{owner} has no {name}"
        elif expected is not None and isinstance(found.node, Function):
            actual = ",".join(_parameters(found.node))
            prefix, is_open, _ = expected.partition("...")
            if not (f"{actual},".startswith(prefix) if is_open else actual == expected):
                yield f"{owner}.{name} takes ({actual}), not ({expected})"


def broken_imports(tree: Tree) -> Iterator[str]:
    for source in SOURCES:
        nodes = list(ast.walk(ast.parse(source.read_bytes())))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "vllm"
            for alias in node.names
        }
        for path in imported.values():
            if tree.find(path) is None:
                yield f"{path} is gone, and {source.name} imports it"
        for node in nodes:
            if isinstance(node, ast.Call) and (path := imported.get(ast.unparse(node.func), "")):
                for keyword in node.keywords:
                    if keyword.arg and not _takes(tree, tree.find(path), keyword.arg):
                        yield f"{path} takes no {keyword.arg}, which {source.name} passes"


def _takes(tree: Tree, called: Definition | None, keyword: str) -> bool:
    if called and isinstance(called.node, ast.ClassDef):
        members = tree.members(called)
        if "__init__" not in members:
            return keyword in members
        called = members["__init__"]
    if called and isinstance(called.node, Function):
        return keyword in _parameters(called.node) or called.node.args.kwarg is not None
    return True


def broken(tree: Tree) -> list[str]:
    return sorted({*broken_members(tree), *broken_imports(tree)})


def changed(tree: Tree, since: Tree) -> Iterator[str]:
    """A function can keep its signature and change its meaning."""
    for owner, _, name, _ in read_internals():
        old, new = since.find(f"{owner}.{name}"), tree.find(f"{owner}.{name}")
        if old and new and isinstance(old.node, Function) and _code(old.node) != _code(new.node):
            yield f"{owner}.{name}"


def _code(node: ast.AST) -> list[str]:
    body = getattr(node, "body", [])
    has_docstring = isinstance(node, Function) and ast.get_docstring(node) is not None
    return [ast.dump(statement) for statement in body[has_docstring:]]


def _tree(folder: str) -> Tree:
    if not Path(folder, "vllm/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{folder} has no package named vllm")
    return Tree(Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=_tree, help="a checkout, a source release or site-packages")
    parser.add_argument(
        "--since", type=_tree, help="also list the functions that differ from this tree's"
    )
    args = parser.parse_args()
    faults = broken(args.tree)
    for fault in faults:
        print(f"broken: {fault}")
    for path in changed(args.tree, args.since) if args.since else ():
        print(f"changed: {path}")
    print(f"{len(faults)} broken")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

"""A Python program's files, compiled and imported from memory."""

import ast
import contextlib
import importlib.util
import io
import linecache
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec
from types import ModuleType

from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Program


@lru_cache(64)
def defined_once(source: bytes, filename: str) -> Callable[[], None]:
    """For a shared worker: make a built-in's definitions, and return the rest of its top level.

    That is each statement that begins with `aici.`. Its runs share the others' globals.
    """
    parts: dict[bool, list[ast.stmt]] = {False: [], True: []}
    for node in ast.parse(source, filename).body:
        parts[ast.unparse(node).startswith("aici.")].append(node)
    definitions, rest = (
        compile(ast.Module(part, []), filename, "exec", dont_inherit=True)
        for part in parts.values()
    )
    names = {"__name__": "__main__"}
    exec(definitions, names)
    return lambda: exec(rest, names)


class Sources:
    """The files by name. It is also their finder and loader, for `sys.meta_path`."""

    def __init__(self, program: Program) -> None:
        self.main = program.filename
        self.files = {program.filename: program.source}
        self.is_archive = program.filename.endswith(".zip")
        if self.is_archive:
            self.main = "main.py"
            with zipfile.ZipFile(io.BytesIO(program.source)) as archive:
                self.files = {n: archive.read(n) for n in archive.namelist() if n.endswith(".py")}
            if self.main not in self.files:
                raise ControllerError(f"{program.filename} has no main.py at its top")

    @contextlib.contextmanager
    def installed(self) -> Iterator[ModuleType]:
        """Yield a new `__main__`. An outer entry of a stack may have files of the same names."""
        names = {"__main__"}
        if self.is_archive:
            sys.meta_path.insert(0, self)
            names |= {name[:-3].removesuffix("/__init__").replace("/", ".") for name in self.files}
        modules = {name: sys.modules.pop(name) for name in filter(_is_programs, names)}
        lines = {name: linecache.cache[name] for name in self.files if name in linecache.cache}
        main = sys.modules["__main__"] = ModuleType("__main__")
        try:
            yield main
        finally:
            if self.is_archive:
                sys.meta_path.remove(self)
            for name in filter(_is_programs, names):
                del sys.modules[name]
            sys.modules.update(modules)
            linecache.cache.update(lines)

    def execute(self, filename: str, module: ModuleType) -> None:
        try:
            # This honours a BOM and a coding line, and translates newlines.
            text = importlib.util.decode_source(self.files[filename])
        except (SyntaxError, UnicodeDecodeError) as error:
            raise ControllerError(f"cannot decode {filename}: {error}") from None
        # Tracebacks take their lines from here. With no time, the entry is never checked on disk.
        lines = [line + "\n" for line in text.split("\n")]
        linecache.cache[filename] = (len(text), None, lines, filename)
        module.__file__ = filename
        exec(compile(text, filename, "exec", dont_inherit=True), module.__dict__)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stem = fullname.replace(".", "/")
        for filename, is_package in (f"{stem}/__init__.py", True), (f"{stem}.py", False):
            if filename in self.files:
                return ModuleSpec(fullname, self, origin=filename, is_package=is_package)  # type: ignore[arg-type]
        if any(filename.startswith(f"{stem}/") for filename in self.files):
            return ModuleSpec(fullname, None, is_package=True)  # a folder with no __init__.py
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python make the module."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None and module.__spec__.origin is not None
        self.execute(module.__spec__.origin, module)


def _is_programs(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and (name == "__main__" or isinstance(module.__loader__, Sources))

"""Imports without files: code is read into memory before the jail closes."""

import importlib
import importlib.util
import marshal
import os
import pkgutil
import struct
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec
from pathlib import Path
from types import ModuleType

from vllm_aici.config import flag

# What controllers may import besides the standard library.
LIBRARIES = (
    *("jinja2", "markupsafe", "pyaici", "regex"),
    *("annotated_types", "pydantic", "pydantic_core", "typing_extensions", "typing_inspection"),
)
OWN_PACKAGES = ("jsonschema_rs", "llguidance", "msgspec", "vllm_aici", "wasmtime")
# Those of them that hold shared libraries, which cannot be loaded once the jail has closed.
_COMPILED_LIBRARIES = ("markupsafe", "pydantic_core", "regex")

# Of no use without files, sockets or a screen, or large, or doing something when imported.
_LEFT_OUT = frozenset(
    """
    antigravity cgi cgitb compileall crypt curses dbm distutils ensurepip ftplib idlelib imaplib
    lib2to3 mailbox mailcap msilib multiprocessing nntplib poplib pydoc_data smtpd smtplib
    ssl telnetlib test tests this tkinter turtle turtledemo venv webbrowser wsgiref xmlrpc __main__
    """.split()  # noqa: SIM905
)
# Shared libraries cannot be loaded later. Which of these exist depends on the Python build.
_EXTENSIONS = """
    _asyncio _bisect _blake2 _bz2 _codecs_cn _codecs_hk _codecs_iso2022 _codecs_jp _codecs_kr
    _codecs_tw _contextvars _csv _ctypes _datetime _decimal _elementtree _hashlib _heapq _json
    _lsprof _lzma _md5 _multibytecodec _opcode _pickle _posixsubprocess _queue _random _sha1 _sha2
    _sha256 _sha3 _sha512 _socket _statistics _struct _typing _zoneinfo array binascii cmath fcntl
    grp math mmap pyexpat resource select termios unicodedata zlib
    """.split()  # noqa: SIM905


class Archive:
    """An importer for the standard library and some packages."""

    def __init__(self, packages: Iterable[str]) -> None:
        found = dict(_walk(sysconfig.get_path("stdlib"), ""))
        for package in packages:
            spec = importlib.util.find_spec(package)
            if spec and spec.origin:
                found[package] = spec.origin
                for folder in spec.submodule_search_locations or ():
                    found.update(_walk(folder, package + "."))
        self._modules = {name: (path, *_read(path)) for name, path in found.items()}

    def install(self) -> None:
        """Load the C extensions, and from then on import from memory alone."""
        for name in _EXTENSIONS:
            with suppress(ImportError):
                importlib.import_module(name)
        sys.meta_path[:] = [BuiltinImporter, FrozenImporter, self]  # type: ignore[list-item]

    def public_names(self, allowed: Iterable[str] = ()) -> list[str]:
        names = {*self._modules, *sys.modules, *sys.builtin_module_names}
        offered = {*sys.stdlib_module_names, *LIBRARIES, *allowed}
        return sorted(name for name in names & offered if not name.startswith("_"))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        origin = self._modules[name][0]
        is_package = origin.endswith("__init__.py")
        spec = ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, data, is_compiled = self._modules[module.__name__]
        if is_compiled:
            code = marshal.loads(data)
        else:
            with warnings.catch_warnings(action="ignore"):
                code = compile(data, path, "exec", dont_inherit=True)
        exec(code, module.__dict__)


def reset_environment() -> None:
    """Leave only what libraries must be told before they load."""
    os.environ.clear()
    # Threads do not survive a fork, and Pydantic would look for plugins among files.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"


def for_programs(allowed: Sequence[str]) -> Archive:
    """All that a controller may import, with the packages that the operator allows."""
    for package in allowed:
        _preload(package)
    for library in _COMPILED_LIBRARIES:
        importlib.import_module(library)
    return Archive([*LIBRARIES, *OWN_PACKAGES, *allowed])


def _preload(package: str) -> None:
    """Import a package that the operator allows, and all of its shared libraries."""
    try:
        module = importlib.import_module(package)
    except Exception as error:
        raise RuntimeError(f"{flag('allow_import')}: cannot import {package}: {error}") from None
    for folder in getattr(module, "__path__", ()):
        for path in Path(folder).rglob("*.so"):
            parts = [*path.parent.relative_to(folder).parts, path.name.partition(".")[0]]
            if not any("test" in part for part in parts):
                with suppress(Exception), warnings.catch_warnings(action="ignore"):
                    importlib.import_module(".".join([package, *parts]))
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError(f"{flag('allow_import')}: {package} starts threads as it is imported")


def _walk(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    for _, name, is_package in pkgutil.iter_modules([folder]):
        if name in _LEFT_OUT:
            continue
        stem = os.path.join(folder, name)
        path = os.path.join(stem, "__init__.py") if is_package else stem + ".py"
        if os.path.exists(path):
            yield prefix + name, path
        if is_package:
            yield from _walk(stem, f"{prefix}{name}.")


def _read(path: str) -> tuple[bytes, bool]:
    """A module's bytecode if it is cached and current, or else its source."""
    stat = os.stat(path)
    stamp = struct.pack("<III", 0, int(stat.st_mtime) & 0xFFFFFFFF, stat.st_size)
    with suppress(OSError), open(importlib.util.cache_from_source(path), "rb") as file:
        if file.read(16) == importlib.util.MAGIC_NUMBER + stamp:
            return file.read(), True
    with open(path, "rb") as file:
        return file.read(), False

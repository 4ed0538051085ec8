"""The rules for tags and module ids, and the controllers that ship in the package."""

import hashlib
import itertools
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from vllm_aici.errors import Refusal
from vllm_aici.protocol import Program
from vllm_aici.registry.sources import LANGUAGES, is_project, read_path, read_program

# A program without source is an interpreter: it runs the request's `controller_arg`.
_PYTHON = Program("python", "controller.py")
_JAVASCRIPT = Program("javascript", "controller.js")
_INTERPRETERS = {
    "pyctrl": _PYTHON,
    "pyvm": _PYTHON,
    "jsctrl": _JAVASCRIPT,
    "jsvm": _JAVASCRIPT,
    "declctrl": Program("declctrl", "controller.json"),
}
# AICI's scripts write no dash between the hour and the minute.
_DATED = re.compile(r"-\d{4}-\d\d-\d\d-\d\d-?\d\d(-\d+)?$")
_GITHUB_NAME = re.compile(r"gh:microsoft/aici/(pyctrl|jsctrl|declctrl)(-latest|/latest|/v[\d.]+)?")


def module_id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_module_id(name: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{64}", name) is not None


def check_tag(name: str) -> None:
    """A name that passes is also safe as a file name."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,49}", name):
        raise Refusal(
            f"bad tag name {name[:80]!r}: a tag is a letter and up to 49 more letters, digits, "
            "'_', '-' or '.'"
        )
    if re.fullmatch(r"[0-9a-fA-F]{21,}", name):
        raise Refusal(f"bad tag name {name!r}: it looks like a module id")


def release_tags(name: str, is_taken: Callable[[str], bool] = lambda tag: False) -> list[str]:
    """Two tags that follow a controller, and a dated one that stays with this version of it.

    `is_taken` tells the tags of other modules. A second release in one minute gets a number.
    """
    dated = f"{name}-{time.strftime('%Y-%m-%d-%H-%M', time.gmtime())}"
    candidates = itertools.chain([dated], (f"{dated}-{n}" for n in itertools.count(2)))
    return [name, f"{name}-latest", next(itertools.filterfalse(is_taken, candidates))]


def is_dated(tag: str) -> bool:
    return _DATED.search(tag) is not None


def family_of(tag: str) -> str:
    """The first of the tags that a release would set together with this one."""
    return _DATED.sub("", tag) if is_dated(tag) else tag.removesuffix("-latest")


def without_github(name: str) -> str:
    """The built-in tag for a name that AICI would download."""
    if match := _GITHUB_NAME.fullmatch(name):
        return match[1]
    if name.startswith("gh:"):
        raise Refusal(f"unknown controller {name[:80]!r}: nothing is downloaded, so upload it")
    return name


def controllers_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each controller in a folder, with its tag."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(("_", ".")):
            continue
        if is_project(path):
            yield path.name.replace("_", "-"), path
        elif path.is_file() and path.suffix.lower() in (*LANGUAGES, ".wasm", ".zip"):
            yield path.stem.replace("_", "-"), path


class Builtins:
    """The interpreters and the library. Like stored modules, they have ids and tags."""

    def __init__(self) -> None:
        self.programs: dict[str, Program] = {}
        self.tags: dict[str, str] = {}
        for name, program in _INTERPRETERS.items():
            # Stored tags may hold these ids, so they must never change.
            self._add(name, module_id_of(b"\0" + program.language.encode()), program)
        for name, path in controllers_in(_library()):
            data = read_path(path)
            program = replace(read_program(data, path.name), builtin=True)
            self._add(name, module_id_of(data), program)

    def _add(self, name: str, module_id: str, program: Program) -> None:
        self.programs[module_id] = program
        self.tags[name] = self.tags[f"{name}-latest"] = module_id


def _library() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "controllers"
    # An editable install runs from the source tree, where the library is beside the package.
    return installed if installed.is_dir() else package.parent / "controllers"

"""The operator's presets: reading their file, keeping it in force, and choosing a request's side.

The presets in force are one immutable `Table`. A reload builds and checks a whole new table before
it replaces the old one, and a request keeps the table that it started with.
"""

import hashlib
import json
import logging
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from vllm_aici.config import flag
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Entry
from vllm_aici.registry import names
from vllm_aici.registry.access import ADMIN
from vllm_aici.registry.registry import Registry
from vllm_aici.registry.stacks import Item, Preset, Resolved, Stacks, loaded
from vllm_aici.text import check_keys, decode_text

logger = logging.getLogger(__name__)

POLL_S, RETRY_S = 0.25, 3.0
# `stack`: the request runs under the preset. `shadow`: it does not, but its reply is examined.
Side = Literal["stack", "shadow", "plain"]
Check = Callable[[Preset], None]  # raises `Refusal`
_SEPARATORS = re.compile(r"[\s,:]*")


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    """A preset as the file has it."""

    stack: list[Item]
    mode: Literal["enforce", "shadow"] = "enforce"
    share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    on_error: Literal["fail", "plain"] = "fail"


class Assignment(NamedTuple):
    """The preset that covers a request, if any, and what it does to that request."""

    preset: Preset | None = None
    side: Side = "plain"

    @property
    def enforced(self) -> Preset | None:
        return self.preset if self.side == "stack" else None


class Table(NamedTuple):
    presets: Mapping[str, Preset] = {}
    default: str = ""

    @property
    def has_shares(self) -> bool:
        return any(preset.share < 1 for preset in self.presets.values())

    def assign(self, model: str | None = None, user: str | None = None) -> Assignment:
        preset = self.presets.get(model or "") or self.presets.get(self.default)
        if preset is None or _place(preset.name, user) >= preset.share:
            return Assignment(preset)
        return Assignment(preset, "shadow" if preset.mode == "shadow" else "stack")

    def describe(self, with_controllers: bool) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "mode": preset.mode,
                "share": preset.share,
                "on_error": preset.on_error,
                "default": name == self.default,
                "controllers": preset.resolved().labels if with_controllers else None,
            }
            for name, preset in self.presets.items()
        ]


def _place(preset: str, user: str | None) -> float:
    """A number in [0, 1). A user keeps theirs, so raising a share takes nobody out of it."""
    if not user:
        return random.random()
    digest = hashlib.sha256(json.dumps([preset, user]).encode()).digest()
    return int.from_bytes(digest[:6]) / (1 << 48)


class Presets:
    """Making one reads `--aici-presets`, and raises `Refusal` if the file is bad."""

    def __init__(self, registry: Registry) -> None:
        self.table = Table()
        self.error = ""  # why the file as it stands is not in force
        self._registry = registry
        self._path = Path(registry.config.presets).expanduser()
        self._checks: list[Check] = []
        self._text = ""  # that the table was made from
        self._stacks: dict[bytes, list[Entry]] = {}  # those in force, by how they are written
        if registry.config.presets:
            self._load(self._read())
        elif default := registry.config.default_preset:
            raise Refusal(f"{flag('default_preset')}: {flag('presets')} has no {default!r}")

    def require(self, check: Check) -> None:
        """Apply `check` to the presets in force, and to every later one. This blocks."""
        self._checks.append(check)
        for name, preset in self.table.presets.items():
            with self._blaming(self._text, name):
                check(preset)

    def check_arguments(self, preset: Preset) -> None:
        """Find a wrong argument now, since no client is told of it later."""
        for entry in preset.entries:
            try:
                self._registry.check_argument(entry)
            except Refusal as error:
                raise Refusal(f"{entry.program.name}: {error}", error.status) from None

    def watch(self, stop: threading.Event, on_reload: Callable[[bool], None]) -> None:
        """Until `stop` is set, load each new content of the file, and tell whether it was good.

        It compares contents, since neither times nor events are reliable on a mounted file.
        """
        seen: str | Refusal = self._text
        tried: str | None = self._text
        while not stop.wait(POLL_S):
            with suppress(Refusal):  # a broken store is reported where it is used
                self._registry.keep_needed()
            before, seen = str(seen), self._try_to_read()
            # An editor may be in the middle of writing, so wait until the file stands still.
            if str(seen) != before or str(seen) == tried:
                continue
            tried = str(seen)
            try:
                if isinstance(seen, Refusal):
                    raise seen
                self._load(seen)
            except Exception as error:  # whatever it is, the thread must go on
                if str(error) != self.error:
                    logger.error("The presets stay as they were. %s", error)
                self.error = str(error)
                on_reload(False)
                if isinstance(error, Refusal) and error.status >= 500:
                    stop.wait(RETRY_S)  # the file is not to blame, so try it again
                    tried = None
            else:
                self.error = ""
                logger.info("Loaded the presets: %s", ", ".join(self.table.presets) or "none")
                on_reload(True)

    def _try_to_read(self) -> str | Refusal:
        try:
            return self._read()
        except Refusal as refusal:
            return refusal

    def _read(self) -> str:
        try:
            return decode_text(self._path.read_bytes(), str(self._path))
        except (OSError, ValueError) as error:
            raise Refusal(f"{flag('presets')}: {error}") from None

    def _load(self, text: str) -> None:
        stacks: dict[bytes, list[Entry]] = {}
        presets, needed = {}, {}
        for name, value in self._parse(text).items():
            with self._blaming(text, name):
                if not (name.strip() and name.isprintable()):
                    raise Refusal("a preset needs a printable name")
                if isinstance(value, list):
                    written = _Written(msgspec.convert(value, list[Item]))
                else:
                    written = msgspec.convert(value, _Written)
            # A stack that has not changed keeps its code, wherever its tags have moved since.
            key = msgspec.json.encode(written.stack)
            if key not in (known := self._stacks | stacks):
                known[key] = self._resolve(text, name, written.stack)
            stacks[key] = known[key]
            presets[name] = Preset(name, stacks[key], written.mode, written.share, written.on_error)
            with self._blaming(text, name):
                for check in self._checks:
                    check(presets[name])
            for item in written.stack:
                needed[item.name.lower() if names.is_module_id(item.name) else item.name] = name
        if (default := self._registry.config.default_preset) and default not in presets:
            raise Refusal(f"{flag('default_preset')}: {self._path} has no {default!r}")
        self._registry.needed, self._stacks, self._text = needed, stacks, text
        self.table = Table(presets, default)

    def _parse(self, text: str) -> dict[str, Any]:
        where = f"{flag('presets')}: {self._path}"
        try:
            check_keys(text)
            document = json.loads(text)
        except json.JSONDecodeError as error:
            line, cause = error.lineno, error.msg
            before, after = text[: error.pos].rstrip(), text[error.pos :]
            if after.startswith(("//", "/*", "#")):
                cause = "JSON has no comments"
            elif before.endswith(",") and after.startswith(("]", "}")):
                line, cause = before.count("\n") + 1, "JSON allows no trailing comma"
            raise Refusal(f"{where}, line {line}: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{where}: {error}") from None
        if not isinstance(document, dict):
            raise Refusal(f"{where}, line 1: the file must be an object, from names to presets")
        return document

    def _resolve(self, text: str, name: str, items: list[Item]) -> list[Entry]:
        stacks, entries = Stacks(self._registry), list[Entry]()
        for index, item in enumerate(items):
            with self._blaming(text, name, "stack", index, "name"):
                found = stacks.resolve([item], caller=ADMIN).entries
                if not found:
                    raise Refusal("none has no place in a preset; an empty stack does the same")
                entries += map(loaded, found)
                Resolved(entries)  # checks their order and number
        return entries

    @contextmanager
    def _blaming(self, text: str, name: str, *path: str | int) -> Iterator[None]:
        """Add the file, the line and the preset to an error."""
        try:
            yield
        except (Refusal, msgspec.ValidationError, OSError) as error:
            if isinstance(error, msgspec.ValidationError):
                path = _path_in(str(error))
            line = _line_of(text, (name, *path))
            status = getattr(error, "status", 500 if isinstance(error, OSError) else 400)
            where = f"{flag('presets')}: {self._path}, line {line}"
            raise Refusal(f"{where}: {name!r}: {error}", status) from None


def _path_in(message: str) -> tuple[str | int, ...]:
    """The place that one of msgspec's errors is about."""
    steps = re.findall(r"\.(\w+)|\[(\d+)\]", message.partition(" - at `$")[2])
    unknown = re.findall(r"unknown field `(.*?)`", message)
    return *(key or int(index) for key, index in steps), *unknown


def _line_of(text: str, path: tuple[str | int, ...]) -> int:
    """In valid JSON, the line of the value at `path`. Steps that lead nowhere are skipped."""
    position = _skip(text, 0)
    for step in path:
        position = dict(_members(text, position)).get(step, position)
    return text.count("\n", 0, position) + 1


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    """Each key or index of the value at `start`, with the position of its own value."""
    decode, index = json.JSONDecoder().raw_decode, 0
    position = _skip(text, start + 1)
    while text[start] in "[{" and text[position] not in "]}":
        key, index = index, index + 1
        if text[start] == "{":
            key, end = decode(text, position)
            position = _skip(text, end)
        yield key, position
        position = _skip(text, decode(text, position)[1])


def _skip(text: str, position: int) -> int:
    separators = _SEPARATORS.match(text, position)
    return separators.end() if separators else position

"""Modules and tags on disk, shared by any number of processes.

    format                      the layout's version
    lock                        held by whoever writes
    modules/ID/module.json      a `Module`; its mtime is the module's last use
    modules/ID/deleted.json     the same file, once the module is deleted and waits to be removed
    modules/ID/owners.json      each owner, and whether it lets others stack their code with it
    modules/ID/code
    modules/ID/KEY.compiled     Wasm compiled for one wasmtime version and CPU
    tags/NAME                   an `OwnedTag`
    retired/NAME                the module that a dated tag had, before the tag was removed
    installed/NAME              the module that the operator's folder last had under this name
    scratch/

Everything is written under scratch/, synced, and renamed into place. So readers take no lock and
see a thing whole or not at all, and a killed writer leaves only scratch, which the next one clears.

Format 1 has no owners. It is read as it is, and the first writer migrates it.
"""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from vllm_aici.config import MIB, data_folder, flag
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Language
from vllm_aici.registry.access import NOBODY, OPERATOR

FORMAT = "2"
# A run opens its module only when it leaves the queue, so a file outlives its last use by this.
KEEP_S = 3600
_BLOCK = 4096
_Record = TypeVar("_Record")
Owners = dict[str, bool]
Ledger = Literal["retired", "installed"]


class Module(msgspec.Struct, frozen=True):
    language: Language
    filename: str
    wasm_size: int  # AICI's names for the size of the upload, and of what is run
    compiled_size: int


class Tag(msgspec.Struct, frozen=True):
    tag: str
    module_id: str
    updated_at: int
    updated_by: str
    wasm_size: int
    compiled_size: int

    @property
    def is_by_operator(self) -> bool:
        return self.updated_by in ("admin", flag("controllers"))


class OwnedTag(Tag, frozen=True):
    owner: str = NOBODY

    def shown(self) -> Tag:
        """As clients see it."""
        return Tag(*msgspec.structs.astuple(self)[:-1])


class Store:
    """Callers check ids and tag names. Nothing touches the disk until it is asked for."""

    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self._folder = folder.absolute()
        self._modules = self._folder / "modules"
        self._tags = self._folder / "tags"
        self._scratch = self._folder / "scratch"
        self._quota_bytes = quota_bytes
        self._thread_lock = threading.RLock()
        self._is_writing = False
        if self._folder.parent == (data_folder() / "servers").absolute():
            self._inherit(data_folder())

    def code_path(self, module_id: str) -> Path:
        return self._modules / module_id / "code"

    def use_module(self, module_id: str) -> Module | None:
        """Look a module up, and keep it from eviction for `KEEP_S`."""
        path = self._modules / module_id / "module.json"
        _touch(path)
        data = self._read(path)
        return None if data is None else self._decode(data, Module, path)

    def module_ids(self) -> list[str]:
        with self._reporting():
            return [path.parent.name for path in self._modules.glob("*/module.json")]

    def owners(self, module_id: str) -> Owners:
        path = self._modules / module_id / "owners.json"
        if (data := self._read(path)) is not None:
            return self._decode(data, Owners, path)
        return self._owners_in_format_1(module_id, self.tags())

    def use_compiled(self, module_id: str, key: str) -> Path | None:
        path = self._modules / module_id / f"{key}.compiled"
        _touch(path)
        return path if path.exists() else None

    def has_deleted(self) -> bool:
        with suppress(OSError):
            return any(self._modules.glob("*/deleted.json"))
        return False

    def has_compiled(self) -> bool:
        with suppress(OSError):
            return any(self._modules.glob("*/*.compiled"))
        return False

    def tag(self, name: str) -> OwnedTag | None:
        data = self._read(self._tags / name)
        return None if data is None else self._decode(data, OwnedTag, self._tags / name)

    def noted(self, ledger: Ledger, name: str) -> str | None:
        data = self._read(self._folder / ledger / name)
        return None if data is None else data.decode(errors="replace")

    def tags(self) -> list[OwnedTag]:
        with self._reporting():
            names = os.listdir(self._tags) if self._format() else []
        return [tag for name in names if (tag := self.tag(name))]

    def add_module(
        self,
        module_id: str,
        module: Module,
        code: bytes,
        compiled: dict[str, bytes],
        *,
        owner: str = NOBODY,
        stackable: bool = False,
        metered: bool = True,
    ) -> Module:
        """Return what is stored, which is another writer's if that one came first.

        Whoever brings the same bytes knows them already, and so becomes one more owner.
        """
        files = {f"{key}.compiled": data for key, data in compiled.items()}
        files |= {"code": code, "owners.json": msgspec.json.encode({owner: stackable})}
        files["module.json"] = msgspec.json.encode(module)  # last, as readers go by it
        folder = self._modules / module_id
        with self.writing():
            if stored := self.use_module(module_id):
                if stored.language == module.language:
                    self.set_owners(module_id, self.owners(module_id) | {owner: stackable})
                return stored
            self.remove_deleted()
            if folder.exists():  # it is deleted, and a queued run may still open its code
                for name, data in files.items():
                    self._replace(folder / name, data)
                (folder / "deleted.json").unlink()
                return module
            if metered:
                self._make_room(sum(_on_disk(len(data)) for data in files.values()))
            staged = self._scratch / module_id
            staged.mkdir()
            for name, data in files.items():
                _write(staged / name, data)
            _sync(staged)
            _publish(staged, folder)
        return module

    def set_owners(self, module_id: str, owners: Owners) -> None:
        with self.writing():
            self._replace(self._modules / module_id / "owners.json", msgspec.json.encode(owners))

    def delete_module(self, module_id: str) -> None:
        """No new run finds it. Its files stay until `KEEP_S` after its last use."""
        folder = self._modules / module_id
        with self.writing():
            _publish(folder / "module.json", folder / "deleted.json")
            self.remove_deleted()

    def remove_deleted(self) -> None:
        with self.writing():
            for path in list(self._modules.glob("*/deleted.json")):
                if _is_idle(path) and not path.with_name("module.json").exists():
                    path.parent.rename(self._scratch / f"deleted-{path.parent.name}")

    def add_compiled(self, module_id: str, key: str, data: bytes) -> None:
        with self.writing():
            folder = self._modules / module_id
            if not folder.exists():
                return
            # One that is still in use belongs to another machine that shares the store.
            for path in folder.glob("*.compiled"):
                if _is_idle(path):
                    path.unlink()
            self._replace(folder / f"{key}.compiled", data)

    def set_tags(self, tags: Sequence[Tag]) -> None:
        """The caller has just used their modules, so no other process can have evicted them."""
        with self.writing():
            for tag in tags:
                self._replace(self._tags / tag.tag, msgspec.json.encode(tag))

    def remove_tag(self, name: str) -> None:
        with self.writing():
            (self._tags / name).unlink()
            _sync(self._tags)

    def note(self, ledger: Ledger, name: str, module_id: str) -> None:
        with self.writing():
            (self._folder / ledger).mkdir(exist_ok=True)
            self._replace(self._folder / ledger / name, module_id.encode())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep every other writer out, so that what is read inside stays true. It may be nested."""
        with self._thread_lock, self._reporting():
            if self._is_writing:
                yield
                return
            # Private, because compiled modules are machine code.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._folder / "lock", "a") as lock:
                _lock(lock.fileno())
                if (found := self._format()) is None:
                    self._claim()
                shutil.rmtree(self._scratch, ignore_errors=True)
                for folder in (self._modules, self._tags, self._scratch):
                    folder.mkdir(exist_ok=True)
                self._is_writing = True
                try:
                    if found != FORMAT:
                        self._migrate()
                    yield
                finally:
                    self._is_writing = False
                    shutil.rmtree(self._scratch, ignore_errors=True)

    def _migrate(self) -> None:
        """The format is written last, so the next writer finishes what a killed one began."""
        tags = self.tags()
        for module_id in self.module_ids():
            self.set_owners(module_id, self._owners_in_format_1(module_id, tags))
        self._replace(self._folder / "format", f"{FORMAT}\n".encode())

    @staticmethod
    def _owners_in_format_1(module_id: str, tags: Sequence[Tag]) -> Owners:
        is_published = any(tag.module_id == module_id and tag.is_by_operator for tag in tags)
        return {OPERATOR if is_published else NOBODY: False}

    def _inherit(self, shared: Path) -> None:
        """Start as a copy of the store that all of a user's servers have by default in format 1."""
        if os.path.exists(self._folder) or not os.path.exists(shared / "format"):
            return
        with self._reporting():
            self._folder.parent.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder.parent) as scratch:
                staged, skipped = Path(scratch, "store"), {str(shared): ("servers", "scratch")}
                shutil.copytree(shared, staged, ignore=lambda at, _: skipped.get(at, ()))
                with suppress(OSError):  # another process of this server was quicker
                    staged.rename(self._folder)

    def _make_room(self, needed: int) -> None:
        quota = f"{self._quota_bytes // MIB} MiB ({flag('store_quota_mb')})"
        if needed > self._quota_bytes:
            raise Refusal(f"the module is larger than the quota for uploads, {quota}", 413)
        tagged = {tag.module_id for tag in self.tags()}
        sizes = {
            folder: sum(_on_disk(file.stat().st_size) for file in folder.iterdir())
            for folder in self._modules.iterdir()
            if folder.name not in tagged
        }
        excess = sum(sizes.values()) + needed - self._quota_bytes
        stored = (self._modules / module_id for module_id in self.module_ids())
        idle = [folder for folder in stored if folder in sizes and _is_idle(folder / "module.json")]
        if excess > sum(sizes[folder] for folder in idle):
            raise Refusal(
                f"untagged modules used in the last {KEEP_S // 60} minutes fill the quota of "
                f"{quota}; try again later",
                429,
            )
        for folder in sorted(idle, key=lambda folder: (folder / "module.json").stat().st_mtime):
            # Readers take no lock, so one may have used it since the list was made.
            if excess > 0 and _is_idle(folder / "module.json"):
                folder.rename(self._scratch / folder.name)
                excess -= sizes[folder]

    def _format(self) -> str | None:
        try:
            found = (self._folder / "format").read_text(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if found not in ("1", FORMAT):
            raise Refusal(
                f"the module store ({flag('store')}) has format {found[:20]!r}, and this version "
                f"of vllm-aici reads formats 1 and {FORMAT}",
                500,
            )
        return found

    def _read(self, path: Path) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            if self._format():
                return path.read_bytes()
        return None

    def _decode(self, data: bytes, kind: type[_Record], path: Path) -> _Record:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            name = path.relative_to(self._folder)
            raise Refusal(f"{name} in the module store is damaged: {error}", 500) from None

    def _replace(self, path: Path, data: bytes) -> None:
        staged = self._scratch / "file"
        _write(staged, data)
        _publish(staged, path)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refusal(
                f"the module store ({flag('store')}) cannot be used: {error.strerror}", 500
            ) from error

    def _claim(self) -> None:
        """Writers delete things, so they must not adopt folders that someone else has filled."""
        for folder in (self._modules, self._tags, self._scratch):
            if folder.exists() and set(os.listdir(folder)) - {"file"}:
                raise Refusal(
                    f"{flag('store')} names a folder that is no module store, but has files in "
                    f"{folder.name}/",
                    500,
                )


def _on_disk(size: int) -> int:
    """Whole blocks, so that the quota bounds the number of small files too."""
    return (size // _BLOCK + 1) * _BLOCK


def _is_idle(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - KEEP_S


def _touch(path: Path) -> None:
    with suppress(OSError):  # a read-only store evicts nothing
        os.utime(path)


def _write(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    _sync(path)


def _publish(staged: Path, path: Path) -> None:
    staged.replace(path)
    _sync(path.parent)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _sync(path: Path) -> None:
    if sys.platform == "win32":
        return  # it can flush neither a folder nor a file that is open for reading
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

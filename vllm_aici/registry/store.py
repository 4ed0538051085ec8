"""Modules and tags on disk, shared by any number of processes.

    format                      the layout's version
    lock                        held by whoever writes
    modules/ID/module.json      a `Module`; its mtime is the module's last use
    modules/ID/code
    modules/ID/KEY.compiled     Wasm compiled for one wasmtime version and CPU
    tags/NAME                   a `Tag`
    scratch/

Everything is written under scratch/, synced, and renamed into place. So readers take no lock and
see a thing whole or not at all, and a killed writer leaves only scratch, which the next one clears.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from vllm_aici.config import MIB, flag
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Language

FORMAT = "1"
# A run opens its module only when it leaves the queue, so a file outlives its last use by this.
KEEP_S = 3600
_BLOCK = 4096
_Record = TypeVar("_Record")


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


def default_folder() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "vllm-aici")


class Store:
    """Callers check ids and tag names. Nothing touches the disk until it is asked for."""

    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self._folder = folder.absolute()
        self._modules = self._folder / "modules"
        self._tags = self._folder / "tags"
        self._scratch = self._folder / "scratch"
        self._quota_bytes = quota_bytes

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
            return [path.name for path in self._modules.glob("*")]

    def use_compiled(self, module_id: str, key: str) -> Path | None:
        path = self._modules / module_id / f"{key}.compiled"
        _touch(path)
        return path if path.exists() else None

    def has_compiled(self) -> bool:
        with suppress(OSError):
            return any(self._modules.glob("*/*.compiled"))
        return False

    def tag(self, name: str) -> Tag | None:
        data = self._read(self._tags / name)
        return None if data is None else self._decode(data, Tag, self._tags / name)

    def tags(self) -> list[Tag]:
        with self._reporting():
            names = os.listdir(self._tags) if self._exists() else []
        return [tag for name in names if (tag := self.tag(name))]

    def add_module(
        self,
        module_id: str,
        module: Module,
        code: bytes,
        compiled: dict[str, bytes],
        *,
        metered: bool = True,
    ) -> Module:
        """Return what is stored, which is another writer's if that one came first."""
        files = {f"{key}.compiled": data for key, data in compiled.items()}
        files |= {"code": code, "module.json": msgspec.json.encode(module)}
        with self._writing():
            if stored := self.use_module(module_id):
                return stored
            if metered:
                self._make_room(sum(_on_disk(len(data)) for data in files.values()))
            staged = self._scratch / module_id
            staged.mkdir()
            for name, data in files.items():
                _write(staged / name, data)
            _sync(staged)
            _publish(staged, self._modules / module_id)
        return module

    def add_compiled(self, module_id: str, key: str, data: bytes) -> None:
        with self._writing():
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
        with self._writing():
            for tag in tags:
                self._replace(self._tags / tag.tag, msgspec.json.encode(tag))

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
        idle = [folder for folder in sizes if _is_idle(folder / "module.json")]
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

    def _exists(self) -> bool:
        try:
            found = (self._folder / "format").read_text(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return False
        if found != FORMAT:
            raise Refusal(
                f"the module store ({flag('store')}) has format {found[:20]!r}, and this version "
                f"of vllm-aici reads format {FORMAT}",
                500,
            )
        return True

    def _read(self, path: Path) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            if self._exists():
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

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._reporting():
            # Private, because compiled modules are machine code.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._folder / "lock", "a") as lock:
                _lock(lock.fileno())
                exists = self._exists()
                if not exists:
                    self._claim()
                shutil.rmtree(self._scratch, ignore_errors=True)
                for folder in (self._modules, self._tags, self._scratch):
                    folder.mkdir(exist_ok=True)
                try:
                    if not exists:
                        self._replace(self._folder / "format", f"{FORMAT}\n".encode())
                    yield
                finally:
                    shutil.rmtree(self._scratch, ignore_errors=True)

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

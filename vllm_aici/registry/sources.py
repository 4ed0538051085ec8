"""Source files and archives as people save them, turned into the one form that runtimes read.

That form is UTF-8 without a BOM, or an uncompressed zip of such files with `main.py` or `main.js`
at its top. Bad input raises `ValueError`.
"""

import io
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.protocol import Language, Program
from vllm_aici.text import decode_text

MAX_ARCHIVE_BYTES = 16 * MIB  # expanded; each run gets its own copy
MAX_ARCHIVE_FILES = 4096
LANGUAGES: dict[str, Language] = {
    ".py": "python",
    ".js": "javascript",
    ".mjs": "javascript",
    ".json": "declctrl",
}
_MAINS: dict[str, Language] = {"main.py": "python", "main.js": "javascript"}
_CLUTTER = {"__MACOSX", "__pycache__", "node_modules", "Thumbs.db", "desktop.ini"}
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError)


class TooLarge(ValueError):
    pass


def decode_source(data: bytes, name: str) -> str:
    if "\0" in (text := decode_text(data, name)):
        raise ValueError(f"{name} is not text: it has a NUL byte; save it as UTF-8")
    return text


def read_program(data: bytes, filename: str) -> Program:
    """Wasm and zips are known by their first bytes, and source files by their name."""
    if not data:
        raise ValueError(f"{filename or 'the upload'} is empty")
    if data.startswith(b"\0asm"):
        return Program("wasm", "controller.wasm", data)
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _archive(_unzip(data))
    path = PureWindowsPath(filename)  # takes either kind of slash
    language = LANGUAGES.get(path.suffix.lower())
    if language is None:
        raise ValueError(
            f"{filename or 'the upload'} is not Wasm or a zip, and has no filename that ends in "
            ".py, .js or .json"
        )
    source = decode_source(data, path.name).encode()
    if len(source) > MAX_PROGRAM_BYTES:
        raise TooLarge(f"{path.name} is larger than {MAX_PROGRAM_BYTES // MIB} MiB")
    return Program(language, path.name, source)


def read_path(path: Path) -> bytes:
    """A file's bytes, or a folder's zip, which depends only on the names and contents in it."""
    if not path.is_dir():
        return path.read_bytes()
    if not is_project(path):
        raise ValueError(f"{path} has no main.py or main.js")
    files = {file.relative_to(path).as_posix(): file for file in _walk(path)}
    _check_size([file.stat().st_size for file in files.values()])
    return _zip({name: file.read_bytes() for name, file in files.items()})


def is_project(path: Path) -> bool:
    return any((path / main).is_file() for main in _MAINS)


def _walk(folder: Path) -> Iterable[Path]:
    for path in folder.iterdir():
        if _is_clutter(path.name) or (path / "pyvenv.cfg").exists():
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _check_size(sizes: list[int]) -> None:
    if len(sizes) > MAX_ARCHIVE_FILES:
        raise TooLarge(f"a controller may have at most {MAX_ARCHIVE_FILES} files")
    if sum(sizes) > MAX_ARCHIVE_BYTES:
        raise TooLarge(f"the files expand to more than {MAX_ARCHIVE_BYTES // MIB} MiB")


def _unzip(data: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = _members(archive)
            _check_size([member.file_size for member in members.values()])
            files = {}
            for name, member in members.items():
                if member.flag_bits & 1:
                    raise ValueError("the zip is encrypted")
                # zipfile expands the other kinds without a bound.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("the zip must be compressed with Deflate, or not at all")
                with archive.open(member) as file:
                    # With a size, a member that understates its own is not expanded beyond it.
                    files[name] = file.read(member.file_size + 1)
            return files
    except _ZIP_FAULTS as error:
        raise ValueError(f"the zip cannot be read: {error}") from None


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/")
        path = PurePosixPath(name)
        if PureWindowsPath(name).anchor or ".." in path.parts:
            raise ValueError(f"the zip has a path outside itself: {name!r}")
        if name.endswith("/") or any(map(_is_clutter, path.parts)):
            continue
        if str(path) in members:
            raise ValueError(f"the zip has {name!r} twice")
        members[str(path)] = member
    return members


def _archive(files: dict[str, bytes]) -> Program:
    while len({name.partition("/")[0] for name in files}) == 1 and all("/" in n for n in files):
        files = {name.partition("/")[2]: data for name, data in files.items()}
    languages = [language for main, language in _MAINS.items() if main in files]
    if len(languages) != 1:
        raise ValueError("a zip needs exactly one of main.py and main.js at its top")
    for name, data in files.items():
        if PurePosixPath(name).suffix in LANGUAGES:
            files[name] = decode_source(data, name).encode()
    return Program(languages[0], "controller.zip", _zip(files))


def _zip(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            member = zipfile.ZipInfo(name)  # has a fixed date
            member.create_system = 3  # as on Unix, wherever this runs
            archive.writestr(member, files[name])
    return buffer.getvalue()

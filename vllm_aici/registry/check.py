"""Unpacks and parses an upload. It runs in a jail."""

import encodings.utf_8_sig  # noqa: F401 (nothing can be imported once the jail has closed)
import io
import zipfile

import msgspec

from vllm_aici.protocol import Program
from vllm_aici.registry.sources import TooLarge, read_program
from vllm_aici.text import check_keys


def check_upload(request: bytes) -> bytes:
    """From `(data, filename)` to `(program or None, why not, whether too large)`, both packed."""
    data, filename = msgspec.msgpack.decode(request)
    try:
        program = read_program(data, filename)
        check_syntax(program)
    except ValueError as error:
        return msgspec.msgpack.encode((None, str(error), isinstance(error, TooLarge)))
    return msgspec.msgpack.encode((program, "", False))


def check_syntax(program: Program) -> None:
    if program.language == "declctrl":
        _check_steps(program)
    elif program.language == "python" and program.filename.endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(program.source)) as archive:
            for name in archive.namelist():
                if name.endswith(".py"):
                    _check_python(archive.read(name), name)
    elif program.language == "python":
        _check_python(program.source, program.filename)


def _check_python(source: bytes, name: str) -> None:
    try:
        compile(source.decode(), name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ValueError(f"{name}, line {error.lineno}: SyntaxError: {error.msg}") from None
    except (MemoryError, RecursionError):
        raise ValueError(f"{name} is too large or nested too deeply to compile") from None


def _check_steps(program: Program) -> None:
    try:
        document = msgspec.json.decode(program.source)
    except msgspec.DecodeError as error:
        raise ValueError(f"{program.filename}: {error}") from None
    except RecursionError:
        raise ValueError(f"{program.filename} is nested too deeply") from None
    check_keys(program.source.decode())
    if not isinstance(document, dict) or not isinstance(document.get("steps"), list):
        raise ValueError(f'{program.filename} is not a DeclCtrl program: it has no list of "steps"')

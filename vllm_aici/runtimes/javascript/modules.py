"""What `import` can find: our library, and the program's own files."""

import functools
import io
import zipfile
from importlib import resources
from pathlib import PurePosixPath

from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Program
from vllm_aici.text import decode_text

LIBRARY = "<aici>/"  # lib/loop.js keeps frames from here out of stacks


@functools.cache
def library() -> dict[str, bytes]:
    folder = resources.files(__package__) / "lib"
    files = {LIBRARY + file.name: file.read_bytes() for file in folder.iterdir()}
    for name, file in ("aici", "aici.js"), ("_aici", "native.js"):
        files[name] = f'export * from "{LIBRARY}{file}";'.encode()
    return files


class Modules:
    def __init__(self, program: Program) -> None:
        self.main = PurePosixPath(program.filename).name
        self._files = {self.main: program.source}
        if program.filename.endswith(".zip"):
            self.main = "main.js"
            with zipfile.ZipFile(io.BytesIO(program.source)) as archive:
                names = [name for name in archive.namelist() if name.endswith((".js", ".mjs"))]
                self._files = {name: archive.read(name) for name in names}
            if self.main not in self._files:
                raise ControllerError(f"{program.filename} has no main.js at its top")

    def find(self, name: str) -> bytes:
        """QuickJS has already resolved `./` and `../` against the importing file."""
        source = library().get(name, self._files.get(name))
        if source is None:
            known = ", ".join(["aici", "_aici", *sorted(self._files)[:20]])
            raise LookupError(f"cannot import {name!r}; the modules are {known}")
        try:
            return decode_text(source, name).encode()
        except ValueError as error:
            raise LookupError(str(error)) from None

"""Things to upload, and a way to see that a store has not changed."""

import io
import zipfile

import wasmtime

PYTHON = b"""import pyaici.server as aici

async def main():
    await aici.FixedTokens("got " + aici.get_arg())

aici.start(main())
"""


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def wasm():
    return bytes(
        wasmtime.wat2wasm("""(module
            (memory (export "memory") 1)
            (func (export "aici_init"))
            (func (export "aici_create") (result i32) i32.const 0)
            (func (export "aici_init_prompt") (param i32))
            (func (export "aici_mid_process") (param i32)))""")
    )


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

import os
import random
import struct
import zipfile

import pytest

from tests.uploads import unzipped, zipped
from vllm_aici.registry.sources import MAX_ARCHIVE_BYTES, read_path, read_program

FILES = {"main.py": b"import lib.words\n", "lib/words.py": "word = 'café'\n".encode()}


@pytest.mark.parametrize("bom", ["utf-8", "utf-8-sig"])
def test_source_becomes_utf8(bom):
    text = "word = 'café'\r\n"
    data = text.encode(bom)
    program = read_program(data, "C:\\Users\\me\\Hello.PY")
    assert (program.language, program.filename) == ("python", "Hello.PY")
    assert program.source == text.encode()


@pytest.mark.parametrize(
    "files",
    [
        FILES,
        {"top/": b"", **{f"top/{name}": data for name, data in FILES.items()}},
        {f"a/b/{name}".replace("/", "\\"): data for name, data in FILES.items()},
        {f"./{name}": data for name, data in FILES.items()},
        {f"top/{n}": d for n, d in FILES.items()}
        | {"__MACOSX/top/._main.py": b"\0\5", ".DS_Store": b"\0", "top/__pycache__/m.pyc": b"\0"},
        {name: data.decode().encode("utf-8-sig") for name, data in FILES.items()},
    ],
    ids=["plain", "top folder", "backslashes", "dots", "macOS", "marked"],
)
def test_zips_as_people_make_them(files):
    program = read_program(zipped(files), "")
    assert (program.language, program.filename) == ("python", "controller.zip")
    assert unzipped(program.source) == FILES


@pytest.mark.parametrize(
    ("data", "filename", "cause"),
    [
        (b"", "x.py", "empty"),
        (b"x = 1", "", "no filename"),
        (b"\x7fELF\2\1\1\0", "x.wasm", "not Wasm"),  # as compiled modules start
        ("a = 1\nb = 'é'".encode("cp1252"), "x.py", "UTF-8 at line 2"),
        ("a = 1".encode("utf-16"), "x.py", "x.py is not valid UTF-8 at line 1; save it as UTF-8"),
        ("a = 1".encode("utf-16-le"), "x.py", "NUL"),
        (zipped({}), "", "main.py"),
        (zipped({"main.py": "", "main.js": ""}), "", "exactly one"),
        (zipped({"a/main.py": "", "b/main.py": ""}), "", "at its top"),
        (zipped({"main.py": "", "../x.py": ""}), "", "outside"),
        (zipped({"main.py": "", "a\\..\\..\\x.py": ""}), "", "outside"),
        (zipped({"main.py": "", "/x.py": ""}), "", "outside"),
        (zipped({"main.py": "", "C:\\x.py": ""}), "", "outside"),
        (zipped({"main.py": "", "./main.py": ""}), "", "twice"),
        (zipped({"main.py": b" " * (MAX_ARCHIVE_BYTES + 1)}), "", "expand"),
        (zipped(FILES)[:-30], "", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, filename, cause):
    with pytest.raises(ValueError, match=cause):
        read_program(data, filename)


def test_member_that_understates_its_size():
    data = bytearray(zipped({"main.py": b" " * 100_000}))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 10)
    with pytest.raises(ValueError, match="cannot be read"):
        read_program(bytes(data), "")


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compression_that_cannot_be_bounded(compression):
    with pytest.raises(ValueError, match="Deflate"):
        read_program(zipped(FILES, compression), "")


def test_damaged_zips_raise_only_value_error():
    rng, refused = random.Random(0), 0
    for _ in range(500):
        data = bytearray(zipped(FILES))
        data[rng.randrange(4, len(data))] = rng.randrange(256)
        try:
            read_program(bytes(data), "")
        except ValueError:
            refused += 1
    assert refused > 100


def test_folder_zips_the_same_each_time_and_without_secrets(tmp_path):
    for name, data in {**FILES, ".env": b"KEY=1", "env/pyvenv.cfg": b"", "env/a.py": b""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    first = read_path(tmp_path)
    os.utime(tmp_path / "main.py", (0, 0))
    assert read_path(tmp_path) == first
    assert unzipped(first) == FILES

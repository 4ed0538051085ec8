"""The store among processes that race and die, and uploads in the real jail."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pyaici import testing
from tests.uploads import PYTHON, wasm, zipped
from vllm_aici.config import MIB, Config
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry
from vllm_aici.registry.store import Module, Store

# Stores and tags `count` modules, and kills itself at its `fatal`-th sync or rename.
WRITER = """
import itertools, os, signal, sys
from pathlib import Path
from vllm_aici.registry.store import Module, Store, Tag

folder, count, fatal = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
calls = itertools.count(1)

def mortal(function):
    def call(*args):
        if next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args)
    return call

os.fsync, os.replace = mortal(os.fsync), mortal(os.replace)
store = Store(folder, 1 << 30)
print(flush=True)
sys.stdin.read()
for n in range(count):
    store.add_module(f"{n:064x}", Module("python", "x.py", 1, 1), bytes([n]) * 100_000, {})
    store.set_tags([Tag("newest", f"{n:064x}", 0, "", 1, 1)])
"""


def start_writer(folder, count, fatal=0):
    command = [sys.executable, "-c", WRITER, folder, str(count), str(fatal)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def assert_whole(folder):
    store = Store(folder, MIB)
    for path in folder.glob("modules/*"):
        assert store.use_module(path.name)
        assert store.code_path(path.name).read_bytes() == bytes([int(path.name, 16)]) * 100_000
    assert all(store.use_module(tag.module_id) for tag in store.tags())


def test_racing_writers_give_whole_modules(tmp_path):
    writers = [start_writer(tmp_path, 20) for _ in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        assert_whole(tmp_path)
    assert [writer.returncode for writer in writers] == [0] * 4
    assert len(list(tmp_path.glob("modules/*"))) == 20
    assert_whole(tmp_path)


def test_kill_at_every_step_of_a_write(tmp_path):
    for fatal in itertools.count(1):
        folder = tmp_path / str(fatal)
        writer = start_writer(folder, 1, fatal)
        writer.communicate(timeout=60)
        assert_whole(folder)
        Store(folder, MIB).add_module("0" * 64, Module("python", "", 1, 1), bytes(100_000), {})
        assert_whole(folder)
        assert not (folder / "scratch").exists()
        if writer.returncode != -signal.SIGKILL:
            break
    assert writer.returncode == 0 and fatal > 8


@pytest.fixture
def registry(tmp_path):
    return Registry(Config(store=str(tmp_path)))


@pytest.mark.parametrize(
    ("data", "filename"),
    [
        (PYTHON.decode().encode("utf-8-sig"), "x.py"),
        (zipped({"top\\main.py": "import lib", "top\\lib.py": PYTHON, "top\\é.txt": ""}), ""),
        (zipped({"main.py": "né = '\\N{POUND SIGN}'\n".encode() + PYTHON}), ""),
    ],
    ids=["marked", "Windows zip", "needs unicodedata"],
)
def test_uploads_run(registry, data, filename):
    module_id, _ = registry.upload(data, filename)
    program, arg = registry.resolve(module_id, "it")
    assert testing.run(program, arg=arg).reply == "got it"


def test_wasm_compiled_in_the_jail_loads_here(registry):
    from vllm_aici.runtimes.wasm.compiler import load

    module_id, module = registry.upload(wasm())
    compiled = Path(registry.resolve(module_id, "")[0].path).read_bytes()
    assert len(compiled) == module.compiled_size != module.wasm_size
    assert "aici_init" in [export.name for export in load(compiled).exports]


@pytest.mark.parametrize(
    ("data", "filename", "cause"),
    [
        (b"\0asm\1\0\0\0junk", "", "invalid Wasm"),
        (b"x = 1\ndef", "x.py", "line 2: SyntaxError"),
        (b"x = " + b"-" * 1_000_000 + b"1", "x.py", "too deeply"),
        (b'{"steps":' + b"[" * 100_000, "x.json", "too deeply"),
    ],
    ids=["Wasm", "syntax", "deep Python", "deep JSON"],
)
def test_the_jail_reports_bad_uploads(registry, tmp_path, data, filename, cause):
    with pytest.raises(Refusal, match=cause) as caught:
        registry.upload(data, filename)
    assert caught.value.status == 400
    assert not any(tmp_path.iterdir())

"""The registry's rules. Jobs run in this process; tests/slow has them in the jail."""

import hashlib
import os
import pkgutil
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

from tests.uploads import PYTHON, contents, wasm, zipped
from vllm_aici.api.auth import KeyMiddleware
from vllm_aici.api.modules import router
from vllm_aici.config import MAX_PROGRAM_BYTES, Config, key_digest
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry
from vllm_aici.registry.access import ADMIN


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    names = []

    def run_job(name, data, config, **limits):
        names.append(name)
        return pkgutil.resolve_name(name)(data)

    monkeypatch.setattr("vllm_aici.sandbox.host.job.run_job", run_job)
    return names


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def open_registry(store, **options):
    return Registry(Config(store=str(store), **options))


def code(registry, name):
    program, _ = registry.resolve(name, "")
    return program.source or Path(program.path).read_bytes()


def refused(status, cause, function, *args, **kwargs):
    with pytest.raises(Refusal, match=cause) as caught:
        function(*args, **kwargs)
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("name", "language"),
    [
        ("pyctrl", "python"),
        ("pyvm-latest", "python"),
        ("gh:microsoft/aici/pyctrl", "python"),
        ("jsvm", "javascript"),
        ("gh:microsoft/aici/jsctrl/v0.0.3", "javascript"),
        ("declctrl-latest", "declctrl"),
    ],
)
def test_inline_programs_need_no_store(store, name, language):
    program, arg = open_registry(store).resolve(name, "\ufeffé", "input")
    assert (program.language, program.source, arg) == (language, "é".encode(), "input")
    assert not store.exists()


def test_library_and_none_need_no_store(tmp_path):
    (tmp_path / "file").touch()
    registry = open_registry(tmp_path / "file" / "store")
    registry.install_folder()
    assert registry.resolve("none", "prompt") == (None, "prompt")
    assert (
        code(registry, "heal") == (Path(__file__).parents[3] / "controllers/heal.py").read_bytes()
    )
    assert "heal-latest" in [tag.tag for tag in registry.tags()]
    refused(500, "--aici-store", registry.upload, PYTHON, "x.py")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("nope", ""), 400, "unknown controller 'nope'"),
        (("../format", ""), 400, "unknown controller"),
        (("0" * 64, ""), 400, "unknown module id"),
        (("gh:me/mine", ""), 400, "nothing is downloaded"),
        (("pyctrl", " "), 400, "empty"),
        (("pyctrl", "\ud800"), 400, "surrogate"),
        (("pyctrl", "é" * (MAX_PROGRAM_BYTES // 2 + 1)), 413, "controller_arg"),
        (("pyctrl", "x", "x" * (MAX_PROGRAM_BYTES + 1)), 413, "controller_input"),
        (("heal", "", "x"), 400, "takes its argument in controller_arg"),
    ],
)
def test_resolve_refuses(store, arguments, status, cause):
    registry = open_registry(store)
    registry.upload(PYTHON, "x.py")
    refused(status, cause, registry.resolve, *arguments)


def test_tags_survive_a_restart_and_move(store):
    registry = open_registry(store)
    first, _ = registry.upload(PYTHON, "x.py")
    second, _ = registry.upload(b"// two", "x.js")
    assert first == hashlib.sha256(PYTHON).hexdigest()
    registry.tag(first, ["mine", "mine-2026-12-25-08-12"])
    restarted = open_registry(store)
    assert code(restarted, "mine") == code(restarted, first.upper()) == PYTHON
    registry.tag(second, ["mine"])
    assert (code(restarted, "mine"), code(restarted, "mine-2026-12-25-08-12")) == (
        b"// two",
        PYTHON,
    )


def test_an_interpreter_takes_a_dated_tag_and_stays_inline(store):
    registry = open_registry(store)
    pyvm = next(tag for tag in registry.tags() if tag.tag == "pyvm")
    registry.tag(pyvm.module_id, ["pyvm-2026-12-25-08-12"])
    assert registry.resolve("pyvm-2026-12-25-08-12", "x") == registry.resolve("pyvm", "x")
    locked = open_registry(store, tagged_only=True)
    refused(403, "inline", locked.resolve, "pyvm-2026-12-25-08-12", "x")


def test_tagged_only_without_an_admin_key_lets_nobody_tag(store):
    module_id, _ = open_registry(store).upload(PYTHON, "x.py")
    refused(403, "tagged-only", open_registry(store, tagged_only=True).tag, module_id, ["mine"])


def test_bad_input_leaves_the_store_as_it_was(store):
    registry = open_registry(store)
    module_id, _ = registry.upload(PYTHON, "x.py")
    before = contents(store)
    for data, filename, cause in [
        (b"\0asm\1\0\0\0junk", "", "Wasm"),
        (b"\0asm\1\0\0\0", "", "export"),
        (b"x = 1\ndef", "x.py", "x.py, line 2: SyntaxError"),
        (zipped({"main.py": "", "lib.py": "def"}), "", "lib.py, line 1"),
        (b'{"steps": [', "x.json", "x.json"),
        (b"[]", "x.json", "steps"),
        (b"x = 1", "x\n.py", "printable"),
    ]:
        refused(400, cause, registry.upload, data, filename)
    refused(409, "stored as python", registry.upload, PYTHON, "x.js")
    for name in ["", "1a", "a/b", "a\n", "é", "a" * 51, "abcdef" * 4, "none", "pyvm", "heal"]:
        refused(400, "bad tag name|built in", registry.tag, module_id, ["good", name])
    refused(400, "unknown module id", registry.tag, "0" * 64, ["good"])
    refused(400, "64 hex", registry.tag, "..", ["good"])
    assert contents(store) == before


def test_admin_key_and_tagged_only(store):
    registry = open_registry(store, admin_key="digest", tagged_only=True)
    refused(403, "--aici-tagged-only", registry.upload, PYTHON, "x.py")
    module_id, _ = registry.upload(PYTHON, "x.py", caller=ADMIN)
    refused(403, "--aici-admin-key", registry.tag, module_id, ["mine"])
    registry.tag(module_id, ["mine"], caller=ADMIN)
    assert registry.resolve("mine", "") == registry.resolve(module_id, "", caller=ADMIN)
    refused(403, "by its id", registry.resolve, module_id, "")
    refused(403, "inline", registry.resolve, "pyctrl", "x")
    assert registry.resolve("pyctrl", "x", caller=ADMIN)[0].source == b"x"
    assert registry.resolve("heal", "")[0].language == "python"


def test_quota_evicts_only_idle_untagged_modules(store):
    registry = open_registry(store, store_quota_mb=1)

    def upload(letter, size=400_000):
        return registry.upload(b"#" + letter * size, "x.py")[0]

    tagged = upload(b"a")
    registry.tag(tagged, ["kept"])
    used, idle = upload(b"b"), upload(b"c")
    refused(429, "--aici-store-quota-mb", upload, b"d")
    refused(413, "--aici-store-quota-mb", upload, b"d", 2_000_000)
    for path in store.glob("modules/*/module.json"):
        os.utime(path, (0, 0))
    registry.resolve(used, "")
    new = upload(b"d")
    assert set(os.listdir(store / "modules")) == {tagged, used, new}
    refused(400, "unknown module id", registry.resolve, idle, "")


def test_stale_wasm_runs_plain_and_is_rebuilt_in_the_background(store, jobs, monkeypatch):
    module_id, _ = open_registry(store).upload(wasm())
    restarted = open_registry(store)
    restarted.install_folder()
    compiled = code(restarted, module_id)
    assert compiled != wasm() and len(jobs) == 1

    monkeypatch.setattr("vllm_aici.runtimes.wasm.cache_key", lambda: "newer")
    upgraded = open_registry(store)
    upgraded.install_folder()
    assert code(upgraded, module_id) == wasm()
    for thread in threading.enumerate():
        if thread.name == "aici-rebuild":
            thread.join(60)
    assert upgraded.resolve(module_id, "")[0].path.endswith("newer.compiled")
    assert len(jobs) == 2


def test_folder_is_installed_and_dated_once(store, tmp_path):
    folder = tmp_path / "controllers"
    (folder / "big_one").mkdir(parents=True)
    for name in ["say_hi.py", "_notes.py", "README.md", "big_one/main.py"]:
        (folder / name).write_bytes(PYTHON)
    registry = open_registry(store, controllers=str(folder), admin_key="digest", tagged_only=True)
    tags = [re.sub(r"\d", "N", tag.tag) for tag in registry.install_folder()]
    suffixes = ["", "-latest", "-NNNN-NN-NN-NN-NN"]
    assert tags == [name + suffix for name in ("big-one", "say-hi") for suffix in suffixes]
    assert registry.install_folder() == []

    (folder / "say_hi.py").write_text("# changed")
    (folder / "typo.py").write_text("def")
    refused(400, r"--aici-controllers.*typo\.py", registry.install_folder)
    assert code(registry, "say-hi") == PYTHON


def test_a_format_1_store_opens(store):
    """Never regenerate the fixture: it stands for the stores that operators have."""
    shutil.copytree(Path(__file__).parent / "store_format_1", store)
    registry = open_registry(store)
    assert code(registry, "hello") == b"print('hello')\n"
    assert registry.resolve("pyvm-2026-12-25-08-12", "x") == registry.resolve("pyvm", "x")
    module_id, _ = registry.upload(PYTHON, "x.py")
    registry.tag(module_id, ["hello"])
    assert code(registry, "hello") == PYTHON


@pytest.mark.parametrize(("name", "cause"), [("format", "format '3'"), ("scratch/a", "no module")])
def test_other_folders_are_left_alone(store, name, cause):
    (store / name).parent.mkdir(parents=True)
    (store / name).write_text("3\n")
    refused(500, cause, open_registry(store).upload, PYTHON, "x.py")
    assert (store / name).read_text() == "3\n"


def test_routes(store):
    app = FastAPI()
    app.include_router(router(open_registry(store, admin_key="digest")))
    app.add_exception_handler(Refusal, lambda _, e: JSONResponse({"message": str(e)}, e.status))

    with TestClient(KeyMiddleware(app, key_digest("secret"), [])) as client:
        upload = client.post("/v1/controllers?filename=x.py", content=PYTHON).json()
        assert upload.keys() == {"module_id", "wasm_size", "compiled_size", "time"}
        assert upload["wasm_size"] == len(PYTHON)
        assert client.post("/v1/controllers", content=b"junk").status_code == 400

        url, body = "/v1/controllers/tags", {"module_id": upload["module_id"], "tags": ["mine"]}
        assert client.post(url, json=body).status_code == 403
        (tag,) = client.post(url, json=body, headers={"api-key": "secret"}).json()["tags"]
        assert " ".join(tag) == "tag module_id updated_at updated_by wasm_size compiled_size"
        assert client.get(url).json()["tags"][0] == tag
        assert "$.tags" in client.post(url, json=body | {"tags": "mine"}).json()["message"]
        assert client.post(url, content=b"\xff").status_code == 400


@pytest.mark.parametrize(
    ("data", "filename"),
    [
        (b"#" * (MAX_PROGRAM_BYTES + 1), "big.py"),
        (zipped({"main.py": b" " * (4 * MAX_PROGRAM_BYTES + 1)}), "big.zip"),
    ],
    ids=["source", "zip"],
)
def test_a_program_that_is_too_large_is_413(store, data, filename):
    refused(413, "MiB", open_registry(store).upload, data, filename)


def test_each_release_in_one_minute_keeps_a_dated_tag(store, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "gmtime", lambda: time.struct_time((2030, 1, 2, 3, 4, 5, 0, 1, 0)))
    (folder := tmp_path / "controllers").mkdir()
    for version in b"# 1", b"# 2", b"# 3", b"# 3":
        (folder / "x.py").write_bytes(version)
        (registry := open_registry(store, controllers=str(folder))).install_folder()
    dated = sorted(tag.tag for tag in registry.tags() if tag.tag.startswith("x-2"))
    assert dated == [f"x-2030-01-02-03-04{number}" for number in ("", "-2", "-3")]
    assert [code(registry, name) for name in dated] == [b"# 1", b"# 2", b"# 3"]

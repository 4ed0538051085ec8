"""Who may move a tag, delete a module, or stack their code with it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.fast.registry.test_registry import code, jobs, open_registry, refused, store  # noqa: F401
from tests.uploads import PYTHON, contents, wasm
from vllm_aici.config import Config, default_store, key_digest
from vllm_aici.registry.access import ADMIN, ANONYMOUS, Caller
from vllm_aici.registry.stacks import Item, Stacks, parse

# ruff: noqa: F811 (fixtures)

ANN, BOB = Caller(key_digest("ann")), Caller(key_digest("bob"))
FORMAT_1 = Path(__file__).parent / "store_format_1"
HELLO = b"print('hello')\n"
DATED = "x-2030-01-02-03-04"


def publish(registry, caller, source, *tags, stackable=False):
    module_id, _ = registry.upload(source, "x.py", caller, stackable)
    registry.tag(module_id, tags, caller)
    return module_id


def stack(registry, caller, *names):
    items = [Item(name, "pass" if name.endswith("ctrl") else "") for name in names]
    return Stacks(registry).resolve(items, caller=caller)


def test_only_the_owner_or_the_admin_changes_a_tag(store):
    registry = open_registry(store)
    publish(registry, ANN, b"# ann", "x")
    theirs = publish(registry, BOB, b"# bob")
    for name in "x", "x-latest", DATED:
        refused(403, "'x' is another API key's", registry.tag, theirs, ["fine", name], BOB)
    refused(403, "another API key's", registry.untag, "x", BOB)
    refused(403, "another API key's", registry.tag, theirs, ["x"], ANONYMOUS)
    assert [tag.tag for tag in registry.tags() if tag.updated_at] == ["x"]
    assert ANN.owner not in repr(registry.tags())

    publish(open_registry(store), ANN, b"# ann again", "x")
    assert code(registry, "x") == b"# ann again"
    registry.tag(theirs, ["x"], ADMIN)
    refused(403, "the operator's", registry.untag, "x", ANN)
    assert registry.untag("x", ADMIN).module_id == theirs
    refused(404, "no tag 'x'", registry.untag, "x", ADMIN)


@pytest.mark.parametrize("dated", [DATED, f"{DATED}-2", "x-2030-01-02-0304"])
@pytest.mark.parametrize("caller", [ANN, ADMIN, ANONYMOUS])
def test_a_dated_tag_never_moves_even_by_way_of_removal(store, dated, caller):
    registry = open_registry(store)
    first, second = publish(registry, caller, b"# 1", dated), publish(registry, caller, b"# 2")
    refused(403, "never moves", registry.tag, second, [dated], caller)
    registry.untag(dated, caller)
    refused(403, "never moves", registry.tag, second, [dated], caller)
    registry.tag(first, [dated], caller)
    assert code(registry, dated) == b"# 1"


def test_a_module_shares_a_stack_with_others_code_only_if_its_owner_allows(store):
    registry = open_registry(store)
    secret = publish(registry, ANN, b"# secret", "secret")
    publish(registry, BOB, b"# spy", "spy")
    registry.tag(secret, ["alias"], BOB)
    for names in [
        ("pyctrl", "secret"),
        ("secret", "jsctrl"),
        ("spy", "ban-phrases", secret),
        ("alias", "spy"),
    ]:
        refused(403, "aici upload --stackable", stack, registry, BOB, *names)
    for caller, *names in [
        (BOB, "ban-phrases", "secret"),
        (BOB, "secret", "secret"),
        (ANN, "pyctrl", "secret"),
        (ADMIN, "spy", "secret"),
    ]:
        assert len(stack(registry, caller, *names).entries) == 2
    publish(registry, ANN, b"# secret", stackable=True)
    assert len(stack(registry, BOB, "spy", "secret").entries) == 2
    refused(403, "spy cannot share", stack, registry, ANN, "spy", "secret")
    publish(registry, ANN, b"# secret")
    refused(403, "secret cannot share", stack, registry, BOB, "spy", "secret")


def test_whoever_uploads_the_same_bytes_owns_them_too(store):
    registry = open_registry(store)
    module_id, _ = registry.upload(wasm(), "", ANN)
    refused(403, "cannot share", stack, registry, BOB, "pyctrl", module_id)
    refused(403, "another API key's", registry.delete, module_id, BOB)
    registry.upload(wasm(), "", BOB)
    assert registry.delete(module_id, ANN) == (module_id, False)
    assert len(stack(registry, BOB, "pyctrl", module_id).entries) == 2
    assert registry.delete(module_id[:8], BOB) == (module_id, True)


def test_a_deleted_module_outlives_the_runs_that_have_found_it(store):
    registry = open_registry(store)
    module_id = publish(registry, ANN, PYTHON, "x")
    queued, _ = registry.resolve("x", "")
    refused(409, "aici untag x", registry.delete, module_id, ANN)
    registry.untag("x", ANN)
    registry.delete(module_id, ANN)
    refused(400, "unknown module id", registry.resolve, module_id, "")
    refused(404, "not in the store", registry.delete, module_id, ANN)
    assert Path(queued.path).read_bytes() == PYTHON

    publish(registry, BOB, PYTHON)
    refused(403, "another API key's", registry.delete, module_id, ANN)
    registry.delete(module_id, BOB)
    os.utime(Path(queued.path).with_name("deleted.json"), (0, 0))
    open_registry(store).install_folder()
    assert not os.listdir(store / "modules")


@pytest.fixture
def start(store, tmp_path):
    """Start a server whose folder has this version of x.py."""
    (folder := tmp_path / "controllers").mkdir()

    def start(version, **options):
        (folder / "x.py").write_bytes(version)
        (registry := open_registry(store, controllers=str(folder), **options)).install_folder()
        return registry

    return start


def test_the_folder_is_the_operator_s(start):
    registry = start(b"# 1")
    for caller in ANN, ANONYMOUS:
        refused(403, "the operator's", publish, registry, caller, b"# mine", "x")
        refused(403, "--aici-stackable-controllers", stack, registry, caller, "pyctrl", "x")
    assert stack(start(b"# 1", stackable_controllers=True), ANN, "pyctrl", "x").entries
    refused(403, "cannot share", stack, start(b"# 1"), ANN, "pyctrl", "x")


def test_a_rollback_holds_until_the_file_changes(start):
    first = start(b"# 1").tags()[0].module_id
    start(b"# 2").tag(first, ["x", "x-latest"], ADMIN)
    assert code(start(b"# 2"), "x") == code(start(b"# 2"), "x-latest") == b"# 1"
    assert code(start(b"# 3"), "x") == b"# 3"
    assert code(start(b"# 2"), "x") == b"# 2"


def test_a_rollback_in_format_1_holds(start, store):
    first = start(b"# 1").tags()[0].module_id
    start(b"# 2").tag(first, ["x"], ADMIN)
    shutil.rmtree(store / "installed")
    for path in store.glob("modules/*/owners.json"):
        path.unlink()
    for path in store.glob("tags/*"):
        record = json.loads(path.read_text())
        del record["owner"]
        path.write_text(json.dumps(record))
    (store / "format").write_text("1\n")
    registry = start(b"# 2")
    assert (code(registry, "x"), code(registry, "x-latest")) == (b"# 1", b"# 2")
    refused(403, "the operator's", registry.tag, first, ["x-latest"], ANN)


def test_format_1_is_read_as_it_is_and_migrated_by_the_first_write(store):
    shutil.copytree(FORMAT_1, store)
    registry, before = open_registry(store), contents(store)
    tags, hello = registry.tags(), registry.tags()[0].module_id
    refused(403, "cannot share", stack, registry, ANONYMOUS, "pyctrl", "hello")
    assert contents(store) == before

    mine = publish(registry, ANN, PYTHON)
    after = contents(store)
    assert after.pop(store / "format") == b"2\n" and before.pop(store / "format") == b"1\n"
    assert before.items() <= after.items() and registry.tags() == tags

    locked = open_registry(store, admin_key="digest")
    refused(403, "admin key", locked.tag, mine, ["hello"], ANN)
    for caller, module_id, source in (ANN, mine, PYTHON), (BOB, hello, HELLO), (ANN, mine, PYTHON):
        registry.tag(module_id, ["hello"], caller)
        assert code(registry, "hello") == source
    refused(403, "cannot share", stack, registry, ANONYMOUS, "pyctrl", hello)


def test_an_admin_key_in_the_clear_is_refused():
    assert Config.parse({"admin_key": key_digest("secret")}).admin_key
    with pytest.raises(ValueError, match="SHA-256") as error:
        Config.parse({"admin_key": "secret"})
    assert "secret" not in str(error.value)


def test_each_port_has_a_store_that_begins_as_the_shared_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    shutil.copytree(FORMAT_1, shared := tmp_path / "vllm-aici")
    before = contents(shared)
    one, two = open_registry(default_store(8000)), open_registry(default_store(8001))
    publish(one, ANN, PYTHON, "hello")
    assert (code(one, "hello"), code(two, "hello")) == (PYTHON, HELLO)
    assert code(open_registry(default_store("/run/a.sock")), "hello") == HELLO
    assert code(open_registry(""), "hello") == PYTHON  # offline
    assert {p: c for p, c in contents(shared).items() if "servers" not in p.parts} == before


@pytest.mark.parametrize(
    "fields",
    [
        {"controller": "ban-phrases", "controller_arg": '{"phrases": ["a"], "phrases": []}'},
        {"controller": "declctrl", "controller_arg": '\ufeff{"phrases": 1, "phr\\u0061ses": 2}'},
        {"controllers": '[{"name": "ban-phrases", "arg": {"phrases": ["a"], "phrases": []}}]'},
    ],
)
def test_a_key_that_is_given_twice_is_named(store, fields):
    stacks = Stacks(open_registry(store))
    refused(400, "'phrases' is given twice", lambda: stacks.resolve(parse(fields)))

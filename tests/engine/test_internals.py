"""`ci/check_vllm.py`, and its list of what the plugin uses of vLLM. No test here imports vLLM."""

import ast
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from ci import check_vllm
from ci.check_vllm import PACKAGE, SOURCES

INSTALLED = Path(importlib.util.find_spec("vllm").origin).resolve().parents[1]
TREE = check_vllm.Tree(INSTALLED)
INTERNALS = check_vllm.read_internals()
LISTED = {internal.name for internal in INTERNALS}
# Members of vLLM's classes whose names the plugin uses only on objects of other libraries.
NAMESAKES = {"body", "device", "dtype", "index", "metadata", "model", "shape", "type"}


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def defined_in(nodes):
    """The names of methods, class attributes and attributes set on `self`."""
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                names.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
            case ast.ClassDef(body=body):
                names.update(item.target.id for item in body if isinstance(item, ast.AnnAssign))
    return names


def test_the_installed_vllm_breaks_no_assumption():
    assert check_vllm.broken(TREE) == []


def test_the_list_names_all_that_the_source_uses():
    """By name, without types: one that a class of ours has too can escape."""
    source = nodes(SOURCES)
    modules = {a.asname or a.name for n in source if isinstance(n, ast.Import) for a in n.names}
    attributes = [node for node in source if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if ast.unparse(node.value) not in modules}
    used -= defined_in(nodes(PACKAGE.rglob("*.py"))) | NAMESAKES
    used -= {name for kind in (bytes, str, list, dict, set, Path) for name in dir(kind)}
    owners = {internal.owner: TREE.find(internal.owner) for internal in INTERNALS}
    classes = {p: TREE.members(o) for p, o in owners.items() if isinstance(o.node, ast.ClassDef)}
    overridden = defined_in(nodes([PACKAGE / "backends/vllm/engine/scheduler.py"])) - {"__init__"}
    used |= overridden & classes["vllm.v1.core.sched.scheduler.Scheduler"].keys()
    unlisted = {
        name: owned
        for name in sorted(used - LISTED)
        if (owned := [path for path, members in classes.items() if name in members])
    }
    assert not unlisted, f"add these to ci/vllm_internals.txt: {unlisted}"


def test_the_list_names_nothing_else():
    text = "".join(path.read_text() for path in SOURCES)
    assert {name for name in LISTED if name not in text} == set()


def test_the_list_marks_the_functions_that_the_plugin_replaces():
    functions = {internal.name for internal in INTERNALS if internal.parameters is not None}
    replaced = set()
    for node in nodes(SOURCES):
        match node:
            case ast.Call(ast.Name("wrap"), [_, ast.Constant(name), _]):
                replaced.add(name)
            case ast.Attribute(owner, name, ast.Store()) if ast.unparse(owner) != "self":
                replaced.update({name} & functions)
    marked = {internal.name for internal in INTERNALS if "!" in internal.marks}
    assert marked == replaced | {"assign_request_id"}  # that one is set on a `self`


@pytest.fixture
def copy(tmp_path):
    """A tree whose `v1` package is a copy, and all else a link."""
    (tmp_path / "vllm").mkdir()
    for path in (INSTALLED / "vllm").iterdir():
        if path.name == "v1":
            shutil.copytree(path, tmp_path / "vllm/v1", ignore=shutil.ignore_patterns("*.pyc"))
        else:
            (tmp_path / "vllm" / path.name).symlink_to(path)
    return tmp_path


def test_the_command_names_each_kind_of_break(copy):
    def edit(file, old, new):
        path = copy / "vllm/v1" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    edit("core/sched/scheduler.py", "kv_holding_waiting", "holding")
    edit("core/block_pool.py", "def touch(self, blocks", "def touch(self, group, blocks")
    edit("engine/__init__.py", "    start_wave:", "    first_wave:")
    edit("core/kv_cache_manager.py", "self.block_pool.evict_blocks(block_ids)", "pass")
    (copy / "vllm/v1/token_buffer.py").unlink()
    command = [check_vllm.__file__, copy, "--since", INSTALLED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    lines = done.stdout.splitlines()
    assert done.returncode == 1, done.stderr
    assert {
        "broken: vllm.v1.core.block_pool.BlockPool.touch takes (group,blocks), not (blocks)",
        "broken: vllm.v1.core.sched.scheduler.Scheduler has no kv_holding_waiting",
        "broken: vllm.v1.engine.EngineCoreOutputs takes no start_wave, which hooks.py passes",
        "changed: vllm.v1.core.kv_cache_manager.KVCacheManager.evict_blocks",
    } <= set(lines)
    assert "broken: vllm.v1.token_buffer.TokenBuffer is gone" in done.stdout
    assert not [line for line in lines if "vllm.config" in line]

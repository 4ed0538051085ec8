"""`patches/series` on a fresh unpack of vLLM's source release."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PATCHES = Path(__file__).parents[2] / "patches"
VERSIONS = [path.parent.name for path in PATCHES.glob("*/plugin-hooks.patch")]


def series(*arguments):
    command = [PATCHES / "series", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def states(action, *arguments):
    done = series(action, *arguments)
    assert done.returncode == 0, done.stderr
    return dict(line.split(": ") for line in done.stdout.splitlines())


def contents(tree):
    return {path: path.read_bytes() for path in tree.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=VERSIONS)
def release(request, tmp_path_factory):
    name, folder = f"vllm-{request.param}", tmp_path_factory.mktemp("release")
    archive = Path(sys.prefix) / "src" / f"{name}.tar.gz"
    assert archive.exists(), "ci/setup fetches the source release; run the tests with ci/test"
    touched = {
        f"{name}/{line.removeprefix('+++ b/')}"
        for patch in (PATCHES / request.param).glob("*.patch")
        for line in patch.read_text().splitlines()
        if line.startswith("+++ b/")
    }
    command = ["tar", "xzf", archive, "-C", folder, f"{name}/PKG-INFO", *touched]
    subprocess.run(command, check=True, timeout=300)
    return folder / name


@pytest.fixture
def tree(release, tmp_path):
    return shutil.copytree(release, tmp_path / release.name)


def test_a_series_applies_once_and_reverts_exactly(tree):
    names = [path.stem for path in (PATCHES / tree.name.removeprefix("vllm-")).glob("*.patch")]
    before = contents(tree)
    assert states("check", tree) == dict.fromkeys(names, "not applied")
    assert contents(tree) == before

    assert states("apply", tree) == dict.fromkeys(names, "applied")
    patched = contents(tree)
    for path in tree.rglob("*.py"):
        assert patched[path] != before[path]
        ast.parse(patched[path])
    assert states("apply", tree) == states("check", tree) == dict.fromkeys(names, "applied")
    assert contents(tree) == patched

    assert states("revert", tree) == dict.fromkeys(names, "not applied")
    assert contents(tree) == before


def test_a_patch_that_does_not_fit_changes_nothing(tree):
    (tree / "vllm/platforms/cpu.py").write_text("pass\n")
    before = contents(tree)
    done = series("apply", tree, "plugin-hooks", "x86-cpu")
    assert done.returncode == 1
    assert "x86-cpu does not fit" in done.stderr
    assert contents(tree) == before


def test_an_unknown_version_or_patch_is_named(tree):
    assert "no patch named 'typo'" in series("apply", tree, "typo").stderr
    (tree / "PKG-INFO").write_text("Version: 0.1.2\n")
    assert "no series for vLLM 0.1.2" in series("check", tree).stderr

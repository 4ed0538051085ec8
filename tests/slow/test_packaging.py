"""The sdist, the wheel built from it, and the client installed from that with no vLLM."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LITTER = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "*.egg-info", "build")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("packaging")


@pytest.fixture(scope="module")
def wheel(work):
    source = shutil.copytree(ROOT, work / "source", ignore=LITTER)
    build = "from setuptools.build_meta import build_sdist; build_sdist('../dist')"
    run(sys.executable, "-c", build, cwd=source)
    [sdist] = work.glob("dist/*.tar.gz")
    pip_wheel = ["-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, *pip_wheel, "--wheel-dir", "dist", sdist, cwd=work)
    [wheel] = work.glob("dist/*.whl")
    return wheel


def test_the_wheel_has_every_file_of_the_packages_and_no_other(work, wheel):
    source = work / "source"
    expected = {
        prefix + path.relative_to(source).as_posix()
        for folder in ("aici_bench", "pyaici", "vllm_aici", "controllers")
        for prefix in ["vllm_aici/" * (folder == "controllers")]
        for path in (source / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in n} == expected


def test_the_client_installs_alone(work, wheel):
    run(sys.executable, "-m", "venv", "--without-pip", "client", cwd=work)
    python = work / "client/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", wheel, cwd=work)
    check = """
import importlib.util, sys
import pyaici.cli, pyaici.client, pyaici.rest, pyaici.server
from vllm_aici.registry.names import Builtins
assert pyaici.__file__.startswith(sys.prefix)
assert not [name for name in ("torch", "numpy", "vllm") if importlib.util.find_spec(name)]
assert "classify" in Builtins().tags
"""
    run(python, "-c", check, cwd=work)
    program = "start(async () => { await fixed('from the ' + 'wheel') })"
    (work / "hello.js").write_text(program)
    assert "from the wheel" in run(work / "client/bin/aici", "run", "--local", "hello.js", cwd=work)

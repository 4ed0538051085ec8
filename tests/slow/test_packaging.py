"""The sdist, the wheel built from it, and the client installed from that with no vLLM."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.engine.serving import MODEL

ROOT = Path(__file__).parents[2]
LITTER = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "*.egg-info", "build")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# The ids are what the model's own tokenizer gives.
USES_THE_LIBRARIES = """
import json
import pyaici.server as aici

async def main():
    assert aici.tokenize("Hello, world<|im_end|>") == [19556, 28, 905, 2]
    assert 2 not in aici.tokenize("<|im_end|>", special=False)
    await aici.FixedTokens(aici.chat([{"role": "user", "content": "Hi"}]))
    with aici.ban(regexes=[r"\\p{Han}"]):
        text = await aici.gen_text(json={"type": "integer", "minimum": 5, "maximum": 7})
    assert 5 <= json.loads(text) <= 7

aici.test(main())
"""
RUNS_THE_REST = """
import json
from importlib.resources import files
from pyaici import testing
from vllm_aici.runtimes.wasm import compiler

samples = json.loads((files("vllm_aici.api") / "playground_static/library.json").read_bytes())
assert "json" in samples
for name, sample in samples.items():
    options = {"arg": sample["argument"], "prompt": sample["prompt"], "max_tokens": 8, "seed": 0}
    result = testing.run(name, **options)
    assert not any(fork.error for fork in result.forks), name
assert compiler.cache_key()
print("ok")
"""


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


def lower_bounds(requirements):
    """Each requirement, pinned to the oldest version that it allows."""
    pins = []
    for requirement in map(Requirement, requirements):
        bounds = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        assert bounds, f"{requirement} has no lower bound"
        if requirement.marker is None or requirement.marker.evaluate():
            pins.append(f"{requirement.name}=={bounds[0]}")
    return pins


def test_every_dependency_has_a_lower_bound():
    for requirements in PROJECT["dependencies"], *PROJECT["optional-dependencies"].values():
        assert lower_bounds(requirements)


@pytest.mark.parametrize("versions", ["newest", "lowest"])
def test_the_client_installs_alone(tmp_path, wheel, versions):
    work = tmp_path
    run(sys.executable, "-m", "venv", "--without-pip", "client", cwd=work)
    python = work / "client/bin/python"
    pins = lower_bounds(PROJECT["dependencies"]) if versions == "lowest" else []
    install = "install", "-q", "--no-compile", wheel, *pins
    run(sys.executable, "-m", "pip", "--python", python, *install, cwd=work)
    check = """
import importlib.util, sys
import pyaici.cli, pyaici.client, pyaici.rest, pyaici.server
from vllm_aici.registry.names import Builtins
assert pyaici.__file__.startswith(sys.prefix)
assert not [name for name in ("torch", "vllm") if importlib.util.find_spec(name)]
assert "classify" in Builtins().tags
"""
    run(python, "-c", check, cwd=work)
    program = "start(async () => { await fixed('from the ' + 'wheel') })"
    (work / "hello.js").write_text(program)
    assert "from the wheel" in run(work / "client/bin/aici", "run", "--local", "hello.js", cwd=work)

    (work / "real.py").write_text(USES_THE_LIBRARIES)
    command = work / "client/bin/aici", "run", "--local", "--tokenizer", MODEL, "real.py"
    assert "TEST OK" in run(*command, cwd=work)
    assert run(python, "-c", RUNS_THE_REST, cwd=work).strip() == "ok"

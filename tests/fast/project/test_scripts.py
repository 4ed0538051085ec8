"""The scripts in ci/, with stand-ins for pip, pytest and nvidia-smi that record their calls."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_aici

ROOT = Path(__file__).parents[3]
RECORDER = 'echo "${0##*/} $*" >>"$CALLS"; exit "${FAIL:-0}"'


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


class Checkout:
    def __init__(self, folder, name):
        self.folder, self.root = folder, folder / name
        shutil.copytree(ROOT / "ci", self.root / "ci")
        (self.root / "vllm_aici.egg-info").mkdir()
        for file in "pyproject.toml", "setup.py":
            shutil.copy(ROOT / file, self.root)
        for builder in "build-vllm-cpu", "setup-llama":
            write_script(self.root / "ci" / builder, RECORDER)
        write_script(folder / "bin/nvidia-smi", 'echo "${GPU:-No devices}"')
        for cache in "cache", "cache/cpu":
            for tool in "python", "pip", "pytest":
                write_script(folder / cache / "venv/bin" / tool, RECORDER)

    def run(self, script, *arguments, **env):
        """Return the calls that the script made."""
        calls = self.folder / "calls"
        calls.write_text("")
        env |= {
            "PATH": f"{self.folder}/bin:{os.defpath}",
            "VLLM_AICI_CACHE": str(self.folder / "cache"),
            "CALLS": str(calls),
        }
        command = [self.root / "ci" / script, *arguments]
        self.done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        return calls.read_text().replace(str(self.folder), "").splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, "my clone")


INSTALL = "python -m pip install -q -e /my clone[test]"
FETCH = "python /my clone/ci/fetch_model.py HuggingFaceTB/SmolLM2-135M-Instruct"


def test_setup_does_each_step_once_and_retries_one_that_failed(checkout):
    assert checkout.run("setup", FAIL="1") == ["build-vllm-cpu "]
    assert checkout.done.returncode == 1
    assert checkout.run("setup") == ["build-vllm-cpu ", INSTALL]
    assert checkout.run("setup") == []


def test_setup_follows_the_checkout_and_its_requirements(checkout, tmp_path):
    checkout.run("setup")
    assert Checkout(tmp_path, "other").run("setup") == [INSTALL.replace("my clone", "other")]
    assert checkout.run("setup") == [INSTALL]
    (checkout.root / "pyproject.toml").write_text("changed")
    assert checkout.run("setup") == [INSTALL]


def test_a_gpu_gets_the_wheel_and_its_tests_get_the_cpu_build(checkout):
    wheel, install = checkout.run("setup", GPU="GPU 0: H100")
    assert wheel.startswith("python -m pip install vllm==") and install == INSTALL
    tests = "pytest tests/fast tests/slow tests/llama tests/engine -n 2 -x"
    assert checkout.run("test", "-x") == ["build-vllm-cpu ", INSTALL, FETCH, "setup-llama ", tests]
    assert "cache/cpu/venv" in checkout.done.stderr
    assert checkout.run("setup", VLLM_AICI_DEVICE="cpu") == []
    assert "holds vLLM for CUDA" in checkout.done.stderr


def test_a_cpu_wheel_replaces_the_build_except_for_the_tests(checkout, tmp_path):
    version = re.search(r"vllm_version=(.*)", (ROOT / "ci/common.sh").read_text())[1]
    wheel = tmp_path / f"vllm-{version}+cpu-cp38-abi3-manylinux_2_34_x86_64.whl"
    for given, fault in (wheel, "no file"), ("vllm-0.1.0+cpu-x.whl", f"takes vllm-{version}+cpu"):
        assert checkout.run("setup", "--wheel", given) == []
        assert fault in checkout.done.stderr
    wheel.touch()
    first, second = checkout.run("setup", "--wheel", wheel, GPU="GPU 0: H100")
    assert first.startswith(f"python -m pip install /{wheel.name} ") and second == INSTALL
    assert checkout.run("setup", GPU="GPU 0: H100") == []
    assert checkout.run("test")[0] == "build-vllm-cpu "
    assert "cache/cpu/venv" in checkout.done.stderr


def test_the_demo_keeps_the_installers_noise_in_a_log(checkout, tmp_path):
    noisy = 'echo "==> Compiling"; seq -f "noise %g" 100; echo "the cause" >&2; exit 1'
    write_script(checkout.root / "ci/build-vllm-cpu", noisy)
    assert checkout.run("demo") == []
    log, shown = tmp_path / "cache/setup.log", checkout.done.stderr.splitlines()
    assert checkout.done.returncode == 1 and str(log) in shown[-1]
    assert "==> Compiling" in shown and "the cause" in shown and "noise 1" not in shown
    assert "noise 1" in log.read_text().splitlines()


def test_the_fast_tier_needs_no_vllm(checkout):
    assert checkout.run("test", "fast", "-k", "slow") == [INSTALL, "pytest tests/fast -k slow"]


def test_the_llama_tier_needs_no_vllm(checkout):
    assert checkout.run("test", "llama") == [INSTALL, "setup-llama ", "pytest tests/llama"]


def test_image_tags():
    command = [ROOT / "ci/images", "--dry-run", "gpu", "cpu", "llama"]
    output = subprocess.check_output(command, text=True, timeout=60, env={"PATH": os.defpath})
    tags = re.findall(r"--tag=vllm-aici:(\S+)", re.sub(r"\d{4}(-\d\d){4}", "DATE", output))
    assert set(tags) >= {
        f"{runtime}{device}-{release}"
        for runtime in ("pyvm", "jsvm")
        for device in ("", "-cpu", "-llama")
        for release in ("latest", "DATE", vllm_aici.__version__)
    }


def test_the_regression_suite_fails_a_controller_without_a_sample():
    command = [sys.executable, ROOT / "ci/regression.py", "http://127.0.0.1/v1/", "unsampled"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "FAIL  unsampled: it has no sample argument" in done.stdout

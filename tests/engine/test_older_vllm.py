"""The contract and the scheduler's cases, on the older of the two supported versions."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAMES = (
    "test_contract",
    "test_internals",
    "scheduler/test_caches",
    "scheduler/test_cases",
    "scheduler/test_extensions",
)
TESTS = [f"tests/engine/{name}.py" for name in NAMES]
SCRIPT = """import sys, pytest, vllm
assert vllm.__version__ == "0.35.0", vllm.__version__
sys.exit(pytest.main(sys.argv[1:]))"""


def test_vllm_0_35():
    command = [ROOT / "ci/with-vllm", "0.35.0", "python", "-c", SCRIPT, "-q", *TESTS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]

import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.modes.run import MODES


@pytest.mark.parametrize("name", MODES)
def test_mode(name):
    process = subprocess.run(
        [sys.executable, "-m", "tests.engine.modes.run", name],
        cwd=Path(__file__).parents[3],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=800,
    )
    assert process.returncode == 0, process.stdout[-12_000:]
    assert all(f"passed: {check}\n" in process.stdout for check in MODES[name].checks)

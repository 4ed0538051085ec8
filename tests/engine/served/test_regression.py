import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "ci/regression.py"


def test_every_library_controller_runs_its_sample(server):
    done = subprocess.run(
        [sys.executable, SCRIPT, server.url],
        env={**os.environ, "AICI_API_KEY": server.api_key},
        capture_output=True,
        text=True,
        timeout=800,
    )
    assert done.returncode == 0, done.stdout + done.stderr

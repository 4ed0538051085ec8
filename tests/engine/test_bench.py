"""The simulated back end, in a process of its own because it configures vLLM."""

import json
import subprocess
import sys


def test_simulated():
    workloads = ["unseen", "template", "backtrack", "classify", "memory", "samplers"]
    command = [sys.executable, "-m", "pyaici.cli", "bench", "--simulated", "--format", "json"]
    command += ["--repeats", "1", "--only", ",".join(workloads)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["backend"] == "simulated"
    assert list(dict.fromkeys(row["workload"] for row in report["rows"])) == workloads
    figures = {row["measure"]: row["figure"] for row in report["rows"]}
    assert None not in figures.values(), report  # both sides wrote the same replies
    assert figures["Four-field template, forward passes"] == 4
    assert figures["Backtrack, positions computed in vain"] == 0
    assert figures["PSS of one of 64 programs under a regex"] > 0

"""The back ends that configure vLLM, each in a process of its own."""

import json
import subprocess
import sys

from tests.engine.serving import MODEL


def bench(*flags):
    command = [sys.executable, "-m", "pyaici.cli", "bench", "--format", "json", "--repeats", "1"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    # Both sides wrote the same replies.
    assert report["rows"] and all(row["figure"] is not None for row in report["rows"]), report
    return report


def test_simulated():
    workloads = ["unseen", "template", "backtrack", "classify", "memory", "samplers"]
    report = bench("--simulated", "--only", ",".join(workloads))
    assert report["backend"] == "simulated"
    assert list(dict.fromkeys(row["workload"] for row in report["rows"])) == workloads
    figures = {row["measure"]: row["figure"] for row in report["rows"]}
    assert figures["Four-field template, forward passes"] == 4
    assert figures["Backtrack, positions computed in vain"] == 0
    assert figures["PSS of one of 64 programs under a regex"] > 0


def test_an_idle_guard_meets_a_long_conversation():
    _, long_chat = bench("--simulated", "--only", "agent")["rows"]
    assert "after 100," in long_chat["measure"]


def test_offline():
    report = bench("--offline", MODEL)
    assert (report["backend"], len(report["rows"])) == ("offline", 1)

"""What mypy makes of a typed program."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import pyaici
import pyaici.server as aici

@pyaici.program(max_tokens=9)
async def count(text: str) -> int:
    return await aici.gen(int)

@pyaici.program
async def twice(text: str) -> str:
    return await count(text)  # wrong

number: int = count.options(seed=1).run("a")
word: str = count.run("a")  # wrong
count.run(1)  # wrong
count.run("a", client=pyaici.Client())
"""


def test_mypy_checks_a_call(tmp_path):
    (tmp_path / "user.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, capture_output=True, text=True, cwd=root, timeout=600).stdout
    wrong = [n for n, line in enumerate(SCRIPT.split("\n"), 1) if line.endswith("# wrong")]
    assert [int(n) for n in re.findall(r"user.py:(\d+): error", output)] == wrong, output

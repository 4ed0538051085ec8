"""The examples in the manual that need a server. See tests/docs.py."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs import PAGES, blocks, name_of
from tests.engine.serving import TIMEOUT_S


def examples(page):
    """Less the controllers that no later block names, which need no server."""
    own = [b for b in blocks(page) if b.language in ("python", "console") and not b.tested_by]
    return [block for block in own if block.filename or not block.is_controller]


def check_console(text):
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
        done = subprocess.run(
            ["bash", "-c", command], capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        for line in shown.splitlines():
            assert line in done.stdout, f"{command}\n{done.stdout}"


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_the_examples_of_a_page_work_in_order(server, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AICI_API_BASE", server.url)
    monkeypatch.setenv("AICI_API_KEY", server.api_key)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for number, block in enumerate(examples(page)):
        text = block.text.replace("http://127.0.0.1:8000", server.root)
        text = re.sub(r'api_key="\w+"', f'api_key="{server.api_key}"', text)
        if block.language == "console":
            check_console(text)
            continue
        path = Path(block.filename or f"example_{number}.py")
        path.write_text(text, encoding="utf-8")
        if not block.filename:
            runpy.run_path(str(path.resolve()), run_name="__main__")

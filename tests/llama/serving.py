"""Starts `aici serve` for tests."""

import contextlib
import os
import re
import subprocess
import sys

from tests.engine.serving import API_KEY, Server, eventually

# With vLLM and PyTorch out of reach, as they are after `pip install ".[llama]"`.
_MAIN = """\
import sys
sys.modules.update(vllm=None, torch=None, transformers=None)
{prelude}
from pyaici.cli import main
sys.exit(main())
"""


def aici(*arguments, prelude=""):
    return [sys.executable, "-c", _MAIN.format(prelude=prelude), *map(str, arguments)]


def finish(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@contextlib.contextmanager
def serve(folder, model, *flags, api_key=API_KEY, prelude=""):
    flags = "--port", 0, "--threads", 1, "--aici-store", folder / "store", *flags
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            aici("serve", model, *flags, prelude=prelude),
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "AICI_API_KEY": api_key},
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+", log.read_text())

    try:
        eventually(address, timeout_s=120)
        yield Server(address()[0], model.stem, process, api_key or "none")
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()

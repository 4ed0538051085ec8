"""The plugin on a copy of vLLM that has the patch meant for upstream, and that patch's hooks."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_aici.backends.vllm.compat import IS_0_35

ROOT = Path(__file__).parents[2]

SMOKE = """
import sys
import vllm, vllm.plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

assert vllm.__file__.startswith(sys.argv[1]), vllm.__file__
calls = []
vllm.plugins.scheduler_hooks.append(lambda cls, config: calls.append("scheduler") or cls)
vllm.plugins.output_hooks.append(lambda processor, output: calls.append("output"))

parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser())
args = vllm.EngineArgs.from_cli_args(parser.parse_args(sys.argv[2:]))
llm = vllm.LLM.from_engine_args(args)
program = '''
import pyaici.server as aici
async def main():
    await aici.GetPrompt()
    label = aici.Label()
    await aici.FixedTokens(" wrong")
    await aici.FixedTokens(" equals", following=label)
    await aici.gen_text(regex=" [0-9]")
aici.start(main())
'''
extra_args = {"controller": "pyctrl", "controller_arg": program}
[output] = llm.generate("2 + 2", vllm.SamplingParams(temperature=0, extra_args=extra_args))
text = output.outputs[0].text
assert text[:-1] == " equals " and text[-1].isdigit(), text
assert set(calls) == {"scheduler", "output"}, calls
"""

OPTIONS = """
--model HuggingFaceTB/SmolLM2-135M-Instruct --plugin aici --dtype float32 --enforce-eager
--max-model-len 256 --block-size 32 --kv-cache-memory-bytes 100000000
--distributed-executor-backend uni
"""


@pytest.fixture
def patched(tmp_path):
    package = Path(importlib.util.find_spec("vllm").origin).resolve().parent
    shutil.copytree(package, tmp_path / "vllm")
    shutil.copy(package.parent / "PKG-INFO", tmp_path)
    apply = [ROOT / "patches/series", "apply", tmp_path, "plugin-hooks"]
    subprocess.run(apply, check=True, timeout=60)
    yield tmp_path
    shutil.rmtree(tmp_path / "vllm")


@pytest.mark.skipif(IS_0_35, reason="the patch is for 0.36")
def test_a_controller_runs_on_patched_vllm(patched):
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(patched), str(ROOT)]),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "XDG_DATA_HOME": str(patched / "data"),
    }
    command = [sys.executable, "-c", SMOKE, patched, *OPTIONS.split()]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]

"""An agent on `aici serve` gets past a fault with `agent-guard`, and not without it."""

import json

import pytest

from tests import agent_task
from tests.llama.serving import serve


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    presets = tmp_path_factory.mktemp("agent") / "presets.json"
    presets.write_text(json.dumps(agent_task.PRESETS))
    flags = "--tool-call-parser", "hermes", "--aici-presets", presets, "--ctx-size", 2048
    with serve(presets.parent, smollm, *flags) as server:
        yield server


@pytest.mark.parametrize("fault", ["empty", "arguments", "inexact"])
def test_the_task_is_done_only_under_the_guard(server, fault):
    agent_task.check(server, fault)

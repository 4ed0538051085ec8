"""An agent on vLLM gets past each fault with `agent-guard`, and not without it."""

import json

import pytest

from tests import agent_task
from tests.engine.serving import serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """At vLLM's default strictness. A stricter server's own grammar would keep wrong calls out."""
    presets = tmp_path_factory.mktemp("agent") / "presets.json"
    presets.write_text(json.dumps(agent_task.PRESETS))
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with serve(presets.parent, "--aici-presets", str(presets), *tools) as running:
        yield running


@pytest.mark.parametrize("fault", agent_task.SIGNS)
def test_the_task_is_done_only_under_the_guard(server, fault):
    agent_task.check(server, fault)

"""An agent on vLLM gets past each fault with `agent-guard`, and not without it."""

import json

import pytest

from tests import agent_task
from tests.engine.serving import serve
from vllm_aici.backends.vllm.compat import IS_0_35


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


@pytest.mark.skipif(IS_0_35, reason="vLLM 0.35 refuses a custom tool that has a grammar")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("syntax", "definition"), [("lark", 'start: "go " /[0-9]+/'), ("regex", r"go \d+")]
)
def test_a_custom_tool_is_held_to_its_grammar(server, syntax, definition, stream):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    request = {"input": "grammar", "tools": [{"type": "custom", "name": "move", "format": form}]}
    request |= {"temperature": 0, "max_output_tokens": 80, "stream": stream}
    for preset, text in ("unguarded", "go on"), ("guarded", "go 12"):
        response = server.openai.responses.create(model=preset, **request)
        (call,) = [*response][-1].response.output if stream else response.output
        assert (call.type, call.name, call.input) == ("custom_tool_call", "move", text)

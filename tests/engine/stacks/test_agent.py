"""An agent on vLLM gets past each fault with `agent-guard`, and not without it."""

import pytest

from tests import agent_task


@pytest.mark.parametrize("fault", agent_task.SIGNS)
def test_the_task_is_done_only_under_the_guard(server, fault):
    agent_task.check(server, fault)

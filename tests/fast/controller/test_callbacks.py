"""A callback belongs to the entry that gave it, also while an inner entry runs."""

import pytest

from pyaici import testing
from tests.languages import Case, program
from vllm_aici.core.run import Run
from vllm_aici.protocol import Exit


def python(body):
    return {"name": program("python", Case(body, "", [], []).source("python"))}


@pytest.mark.parametrize("scope", ["every(2, report)", "ban(['b'], on_rewind=report)"])
def test_a_callback_sets_the_result_of_its_own_entry(scope):
    outer = python(f"report = lambda *_: set_result('outer')\nwith {scope}:\n    await rest()")
    inner = python("set_result('inner')\nawait gen_text(max_tokens=5)")
    assert testing.run([outer, inner], prompt=">", script="aaabc").results == ["outer", "inner"]


def test_the_innermost_entry_that_raised_is_reported(monkeypatch):
    exits, on_message = [], Run.on_message

    def spy(self, sequence, message):
        exits.extend([message.entry] if isinstance(message, Exit) else [])
        on_message(self, sequence, message)

    monkeypatch.setattr(Run, "on_message", spy)
    for outer, inner in ("await rest()", "1 / 0"), ("await rest()", "def"), ("1 / 0", "pass"):
        testing.run([python(outer), python(inner)])
    assert exits == [1, 1, 0]

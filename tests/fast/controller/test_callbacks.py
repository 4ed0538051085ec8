"""A callback belongs to the entry that gave it, also while an inner entry runs."""

import pytest

from pyaici import testing
from tests.languages import Case, program


def python(body):
    return {"name": program("python", Case(body, "", [], []).source("python"))}


@pytest.mark.parametrize("scope", ["every(2, report)", "ban(['b'], on_rewind=report)"])
def test_a_callback_sets_the_result_of_its_own_entry(scope):
    outer = python(f"report = lambda *_: set_result('outer')\nwith {scope}:\n    await rest()")
    inner = python("set_result('inner')\nawait gen_text(max_tokens=5)")
    assert testing.run([outer, inner], prompt=">", script="aaabc").results == ["outer", "inner"]

import pytest

from tests.engine.modes.run import MODES, run_apart


@pytest.mark.parametrize("name", MODES)
def test_mode(name, tmp_path):
    passed = run_apart(name, tmp_path / "log")
    output = (tmp_path / "log").read_text()
    assert passed, output[-12_000:]
    assert all(f"passed: {name}, {check}\n" in output for check in MODES[name].checks)

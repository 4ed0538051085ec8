"""Presets, keys and the dashboard on `aici serve`."""

import pytest

from tests.engine.serving import API_KEY
from tests.llama.serving import serve

pytest.register_assert_rewrite("tests.preset_checks")

from tests.preset_checks import *  # noqa: E402, F403
from tests.preset_checks import OTHER_KEY, Operator, flags  # noqa: E402


@pytest.fixture(scope="module")
def operator(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    keys = "--api-key", API_KEY, "--api-key", OTHER_KEY
    with serve(folder, models["llama"], "--ctx-size", 1024, *keys, *flags(folder)) as server:
        yield Operator(server, folder, eos=2)

import json
import os

import pytest

from tests.engine.serving import serve

os.environ.update(LANGCHAIN_TRACING_V2="false", LANGSMITH_TRACING="false")

PRESETS = {
    "no-paris": [{"name": "ban-phrases", "arg": {"phrases": ["Paris", "hidden-phrase"]}}],
    "redacted": [{"name": "redact", "arg": {"phrases": ["Paris"]}}],
    "idle": [{"name": "ban-phrases", "arg": {"phrases": ["zqxj"]}}],
}


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A server as an application would have it."""
    folder = tmp_path_factory.mktemp("stacks")
    (folder / "presets.json").write_text(json.dumps(PRESETS))
    thinking = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    with serve(
        folder,
        *("--aici-presets", str(folder / "presets.json")),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--tool-strict-level", "parameter"),
        *("--reasoning-config", json.dumps(thinking)),
    ) as running:
        yield running

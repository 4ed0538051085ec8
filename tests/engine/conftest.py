import os

import pytest

from tests.engine.serving import ENVIRONMENT, ROOT_PATH, Server, serve

os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real server. AICI_TEST_SERVER names one that is already up, started as `serve` does."""
    if root := os.environ.get("AICI_TEST_SERVER"):
        yield Server(root)
        return
    with serve(
        tmp_path_factory.mktemp("server"),
        "--root-path",
        ROOT_PATH,
        env={"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    ) as running:
        yield running

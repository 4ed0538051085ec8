import pytest

import pyaici
from tests.scripted_server import serve
from vllm_aici.vocabulary import byte_spec


def shout(tokens):
    """The model repeats the first line in capitals."""
    line, _, written = bytes(tokens).partition(b"\n")
    spec, wanted = byte_spec(), line.upper()[len(written) :]
    return [9.0 * (token == (wanted or spec.eos_ids)[0]) for token in range(spec.vocab_size)]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with (
        serve(tmp_path_factory.mktemp("store"), "key", "", shout) as (root, service),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AICI_API_BASE", f"{root}/v1/")
        patch.setenv("AICI_API_KEY", "key")
        yield service


@pytest.fixture
def client(scripted):
    with pyaici.Client() as client:
        yield client

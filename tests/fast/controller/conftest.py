import pytest

from vllm_aici import protocol
from vllm_aici.core.run import Run


@pytest.fixture
def samples(monkeypatch):
    """The `Sample` calls that reach the host."""
    seen, on_message = [], Run.on_message

    def spy(self, sequence, message):
        if isinstance(message, protocol.Sample):
            seen.append(message)
        on_message(self, sequence, message)

    monkeypatch.setattr(Run, "on_message", spy)
    return seen

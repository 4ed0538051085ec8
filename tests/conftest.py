"""Which tests share a process, when `-n` starts several."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# A vLLM server binds its worker to the first cores, so two at once would gain nothing.
SERVERS = (
    "engine/served/",
    "engine/stacks/",
    "engine/test_families.py",
    "engine/test_lifecycle.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay together, for its fixtures. Each mode starts an engine of its own."""
    for item in items:
        path = item.path.relative_to(TESTS).as_posix()
        if not path.startswith("engine/modes/"):
            item.add_marker(
                pytest.mark.xdist_group("servers" if path.startswith(SERVERS) else path)
            )

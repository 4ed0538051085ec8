"""Which tests share a process when `-n` starts several, and which wait for ci/regression."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# A vLLM server binds its worker to the first cores, so two at once would gain nothing.
SERVERS = (
    "engine/served/",
    "engine/stacks/",
    "engine/test_drafters.py",
    "engine/test_families.py",
    "engine/test_lifecycle.py",
    "engine/test_presets.py",
    "engine/test_transfer.py",
)
# Each of these starts an engine of its own, for something that few changes can break.
RARE_MODES = (
    *("real-sync", "tight", "no-prefix-cache", "float16", "tensor-parallel", "pipeline-parallel"),
    *("llama4", "gpt-oss", "gpu-runner-gemma", "hybrid", "hybrid-cached", "hybrid-tight"),
    *("eagle", "draft-model", "hybrid-mtp", "real-async"),
)
REGRESSION = (
    *(f"engine/modes/test_modes.py::test_mode[{name}]" for name in RARE_MODES),
    "engine/served/test_loops.py::test_real_loops_are_broken_off",
    "engine/served/test_regression.py::test_every_library_controller_runs_its_sample",
    "engine/test_bench.py",
    "engine/test_families.py::TestHarmony",
    "engine/test_families.py::TestImages",
    "engine/test_families.py::test_mistral",
    "engine/test_lifecycle.py::test_a_short_soak",
    "engine/test_lifecycle.py::test_data_parallel_engines_behind_two_api_processes",
    "engine/test_patched.py",
    "engine/test_tool_arguments.py::test_we_read_the_calls_that_harmony_reads",  # a download
    "slow/test_packaging.py::test_the_client_installs_alone[lowest]",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay together, for its fixtures. Each mode starts an engine of its own."""
    for item in items:
        path = item.path.relative_to(TESTS).as_posix()
        if item.nodeid.removeprefix("tests/").startswith(REGRESSION):
            item.add_marker(pytest.mark.regression)
        if not path.startswith("engine/modes/"):
            item.add_marker(
                pytest.mark.xdist_group("servers" if path.startswith(SERVERS) else path)
            )

"""A kernel whose /proc has no RssAnon, VmPTE or smaps_rollup, as under gVisor."""

import pytest

from tests.guests import Host
from vllm_aici.sandbox import launch
from vllm_aici.sandbox.linux import memory, syscalls

HIDE = """
from vllm_aici.sandbox.linux import syscalls
def read_less(path, read=syscalls.read_sizes):
    if path.endswith("smaps_rollup"):
        raise FileNotFoundError(path)
    return {k: size for k, size in read(path).items() if k in ("VmSize", "VmRSS", "VmData")}
syscalls.read_sizes = read_less
"""


@pytest.fixture
def poor_proc(monkeypatch):
    monkeypatch.setattr(syscalls, "read_sizes", syscalls.read_sizes)
    exec(HIDE, {})
    in_children = "exec(" + repr(HIDE).replace("{", "{{").replace("}", "}}") + "); import {0};"
    monkeypatch.setattr(launch, "_BOOTSTRAP", launch._BOOTSTRAP.replace("import {0};", in_children))


def test_this_kernel_has_all():
    assert memory.weaker_limits() == []


def test_it_starts_says_what_is_weaker_and_still_limits_memory(poor_proc, caplog):
    hog = "data = bytearray(b'x') * (120 << 20)\nfor _ in range(3000): time.sleep(0.01)"
    with Host(total_memory_mb=64, init_timeout_ms=60_000) as host:
        assert host.values("result(1)") == [1]
        assert "--aici-total-memory-mb" in host.run(hog).exit.error
    assert "--aici-memory-mb is measured" in caplog.text
    assert "--aici-total-memory-mb counts" in caplog.text

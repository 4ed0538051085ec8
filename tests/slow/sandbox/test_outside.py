"""Signals from outside the server, and a Python that lacks some of the usual calls."""

import fcntl
import os
import signal

import psutil
import pytest
from msgspec.structs import replace

from tests.guests import Host, eventually, is_gone, start
from tests.players import LETTERS, player, worker_pid
from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.errors import Refusal
from vllm_aici.sandbox.host.job import run_job


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT", "SIGSTOP"])
@pytest.mark.parametrize("doing", ["channel.read()", "time.sleep(99)"])
def test_a_signal_from_outside_is_the_servers_fault(host, name, doing):
    guest = host.spawn(f"channel.send(p.Log('')); channel.send(p.Idle()); channel.flush(); {doing}")
    host.next(guest), host.next(guest)
    eventually(lambda: guest.process.pid)
    os.kill(guest.process.pid, getattr(signal, name))
    end = host.next(guest)
    assert end.killed and end.server_fault and "from outside" in end.error


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_run_whose_spare_is_killed_gets_another_sandbox(host, tmp_path, is_stored):
    opening = start("call(p.Fork(2)); result(1)")
    if is_stored:
        (path := tmp_path / "code").write_bytes(opening.program.source)
        opening = replace(opening, program=p.Program("python", "main.py", path=str(path)))
    eventually(lambda: host.pool.spares.full)
    # Suspended, a spare still looks alive when it is taken, as one does that is about to die.
    (spare := psutil.Process(host.pool.spares._stock[0].pid)).suspend()
    eventually(lambda: spare.status() == psutil.STATUS_STOPPED)
    guest = host.pool.spawn(opening)
    assert guest.process.pid == spare.pid
    spare.kill()
    assert [(each.exit.error, each.results) for each in host.finish(guest)] == [("", [1])] * 2


def test_a_run_gets_only_one_other_sandbox(host):
    guest = host.spawn("time.sleep(99)")
    for _ in range(2):
        process = guest.process
        eventually(lambda: process.pid)  # noqa: B023
        os.kill(process.pid, signal.SIGKILL)
        eventually(lambda: host.listen(0.01) or guest.ended or guest.process is not process)  # noqa: B023
    end = host.next(guest)
    assert end.server_fault and "from outside" in end.error


def test_a_controller_cannot_blame_the_server(host):
    end = host.run("channel.send(p.Exit('not me', server_fault=True))").exit
    assert (end.error, end.server_fault) == ("not me", False)


def test_a_suspended_zygote_and_its_spares_are_replaced():
    with Host() as host:
        eventually(lambda: host.pool.spares.full)
        processes = host.pool.zygote.process, *host.pool.spares._stock
        suspended = [psutil.Process(process.pid) for process in processes]
        assert len(suspended) == 3
        for child in suspended:
            child.suspend()
        eventually(lambda: all(is_gone(child.pid) for child in suspended))
        assert [host.values("result(1)") for _ in range(4)] == [[1]] * 4


def test_runs_that_wait_for_a_suspended_zygote_get_the_next():
    with Host(spare_sandboxes=0) as host:
        (zygote := psutil.Process(host.pool.zygote.process.pid)).suspend()
        eventually(lambda: zygote.status() == psutil.STATUS_STOPPED)
        assert host.values("result(1)") == [1]


def test_a_suspended_worker_is_replaced_and_its_runs_go_on():
    # With these limits nothing else would notice within the time that a test may wait.
    with Host(shared_workers=1, step_cpu_ms=100_000) as host:
        players = [player(host, 2 * LETTERS, builtin=builtin).play(1) for builtin in (True, False)]
        os.kill(pid := worker_pid(host), signal.SIGSTOP)
        assert [each.play().result[0] for each in players] == ["cficfi"] * 2
        assert is_gone(pid)


def test_a_job_that_is_killed_is_the_servers_fault(monkeypatch):
    monkeypatch.setattr(
        "vllm_aici.sandbox.launch.command", lambda *_: ["/bin/sh", "-c", "kill -9 $$"]
    )
    with pytest.raises(Refusal, match="from outside") as refusal:
        run_job("builtins:bytes", b"", Config(), timeout_s=60, memory_mb=64)
    assert refusal.value.status == 500


def test_a_python_built_for_an_old_c_library(monkeypatch):
    """As conda-forge's is."""
    for module, prefixes in (os, ("memfd_", "MFD_")), (fcntl, ("F_SEAL", "F_ADD_SEALS")):
        for name in [name for name in dir(module) if name.startswith(prefixes)]:
            monkeypatch.delattr(module, name)
    with Host(shared_workers=1) as host:
        assert player(host, LETTERS).play().result == ["cfi", True]

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.guests import TIMEOUT_S, Host, eventually, is_gone, processes_in_group
from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.errors import ControllerError
from vllm_aici.sandbox.host import open_portable_pool
from vllm_aici.sandbox.host.job import run_job
from vllm_aici.vocabulary import byte_spec

FORKS = """
    before = random.random()
    call(p.ReadVar("x"))
    channel.send(p.Log("once"))
    path = [call(p.Fork(2)).seq_id, call(p.Fork(2)).seq_id]
    result([path, before, random.random()])
"""


def python(source):
    """Run a host in a process of its own, since what it does to itself cannot be undone."""
    command = [sys.executable, "-c", "from tests.guests import *\n" + source]
    root = Path(__file__).parents[3]
    return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True)


def printed_by(source):
    with python(source) as process:
        try:
            return process.communicate(timeout=TIMEOUT_S)[0]
        finally:
            process.kill()


def test_a_killed_zygote_is_replaced_and_runs_go_on():
    with Host() as host:
        running = host.spawn("call(p.Idle()); call(p.Fork(2)); result(1)")
        host.next(running)
        host.pool.zygote.process.kill()
        host.pool.zygote.process.wait(TIMEOUT_S)
        later = [host.spawn("result(2)") for _ in range(5)]
        running.send(p.Resumed())
        assert [outcome.results for outcome in host.finish(running)] == [[1], [1]]
        assert [host.finish(guest)[0].results for guest in later] == [[2]] * 5


def test_a_dead_spare_is_not_used():
    me = psutil.Process()
    before = set(me.children())
    with Host() as host:
        eventually(lambda: len(set(me.children()) - before) == 3)
        for child in set(me.children()) - before:
            if child.pid != host.pool.zygote.process.pid:
                child.kill()
                eventually(lambda: is_gone(child.pid) or child.status() == "zombie")  # noqa: B023
        assert host.values("result(1)") == [1]


def test_spares_take_a_burst_and_are_replaced_when_its_runs_end():
    me = psutil.Process()
    before = set(me.children())
    size = len(os.sched_getaffinity(0)) + 10
    with Host(spare_sandboxes=size) as host:
        eventually(lambda: host.pool.spares.full)
        spares = {child.pid for child in set(me.children()) - before}
        assert len(spares) == 1 + size
        guests = [host.spawn("call(p.Idle()); result(1)") for _ in range(size)]
        assert {guest.process.pid for guest in guests} < spares
        time.sleep(0.3)
        assert not host.pool.spares.full
        assert [host.finish(guest)[0].results for guest in guests] == [[1]] * size
        eventually(lambda: host.pool.spares.full)
        eventually(lambda: len(set(me.children()) - before) == 1 + size)
    assert set(me.children()) == before


def test_runs_start_without_spares():
    with Host(spare_sandboxes=0) as host:
        assert host.values("result(1)") == [1]


def test_the_zygotes_rehearsal_leaves_no_trace():
    source = """
        import linecache, pyaici.server as aici
        result([aici.AiciAsync.instance, aici.get_arg(), aici.log_level, list(linecache.cache)])
    """
    with Host() as host:
        assert host.values(source) == [[None, "", 1, ["main.py"]]]


def test_nothing_is_left_behind():
    me = psutil.Process()

    def census():
        return set(me.children()), me.num_fds(), me.num_threads()

    before = census()
    with Host() as host:
        for _ in range(20):
            host.values("call(p.Fork(3))")
            host.run("os._exit(1)")
            host.spawn("").kill()
            guest = host.spawn("call(p.Fork(4)); time.sleep(99)")
            host.next(guest)
            for each in (*guest.fork([p.Forked(i, [0, 1, 2, 3]) for i in range(4)]), guest):
                each.kill()
        eventually(lambda: len(set(me.children()) - before[0]) == 3)  # the zygote and the spares
        for _ in range(10):
            host.spawn("while True: pass")
    assert census() == before


def test_nothing_survives_a_killed_engine():
    source = """
host = Host()
guest = host.spawn("call(p.Fork(2)); channel.send(p.Idle()); channel.flush(); time.sleep(999)")
host.next(guest)
for each in (guest, *guest.fork([p.Forked(0, [0, 1]), p.Forked(1, [0, 1])])):
    host.next(each)
print("ready", flush=True)
time.sleep(999)
"""
    with python(source) as engine:
        try:
            assert engine.stdout.readline() == "ready\n"
            children = psutil.Process(engine.pid).children()
        finally:
            engine.kill()
    assert len(children) >= 3

    def runs(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(runs, children)))


def test_many_runs_at_once():
    with Host() as host:
        guests = [host.spawn(f"call(p.Idle()); result({i})") for i in range(320)]
        assert [host.finish(guest)[0].results for guest in guests] == [[i] for i in range(320)]


def test_running_out_of_descriptors_fails_only_the_new_fork():
    with Host() as host:
        guest = host.spawn("call(p.Fork(2)); result(1)")
        host.next(guest)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            (child,) = guest.fork([p.Forked(0, [0, 1]), p.Forked(1, [0, 1])])
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert "Too many open files" in host.next(child).error
        assert host.finish(guest)[0].results == [1]


def test_a_fork_that_the_kernel_refuses_fails_only_the_new_fork():
    with Host() as host:
        guest = host.spawn("""
            from vllm_aici.sandbox.linux import syscalls
            def refuse(): raise BlockingIOError
            syscalls.fork_sibling = refuse
            call(p.Fork(2)); result(1)
        """)
        parent, child = host.finish(guest)
        assert parent.results == [1]
        assert "out of processes" in child.exit.error
        eventually(lambda: processes_in_group(guest.process.pid) == [])


def test_forks_are_replayed_when_the_container_has_the_listener():
    assert printed_by(f"""
from vllm_aici.sandbox.linux import syscalls
from vllm_aici.sandbox.linux import seccomp
syscalls.syscall("prctl", syscalls.PR_SET_NO_NEW_PRIVS, 1)
seccomp._install(seccomp._program({{}}, seccomp._ALLOW), seccomp._FLAG_NEW_LISTENER)
with Host() as host:
    print("seccomp" in host.pool.layers, "seccomp-notify" in host.pool.layers)
    print([path for path, _, _ in host.values({FORKS!r})])
    source = "from vllm_aici.sandbox.linux import syscalls; syscalls.fork_sibling()"
    print(host.run(source).exit.error[-23:])
""").splitlines() == ["True False", "[[0, 0], [1, 0], [1, 1], [0, 1]]", "Operation not permitted"]


def test_without_seccomp_the_operator_must_opt_in():
    refusal, *rest = printed_by("""
from vllm_aici.sandbox.linux import syscalls
from vllm_aici.sandbox.linux import seccomp
syscalls.syscall("prctl", syscalls.PR_SET_NO_NEW_PRIVS, 1)
seccomp._install(seccomp._program({"seccomp": seccomp._return(seccomp._DENY)}, seccomp._ALLOW), 0)
try:
    Host()
except RuntimeError as error:
    print(error)
with Host(unsafe_no_sandbox=True) as host:
    print("seccomp" in host.pool.layers, host.values("result(call(p.Fork(2)).seq_id)"))
""").splitlines()
    assert "lack of seccomp" in refusal and "--aici-unsafe-no-sandbox" in refusal
    assert rest == ["False [0, 1]"]


def test_the_portable_pool_forks_as_the_jailed_one_does():
    with Host() as jailed, Host(open_portable_pool(byte_spec(), Config())) as portable:
        assert portable.values(FORKS, seed=1) == jailed.values(FORKS, seed=1)
        outcomes = portable.finish(portable.spawn(FORKS))
        assert [outcome.logs for outcome in outcomes] == ["once", "", "", ""]
        assert len({outcome.results[0][1] for outcome in outcomes}) == 1


def test_a_replay_that_differs_fails_that_fork():
    with Host(open_portable_pool(byte_spec(), Config())) as host:
        parent, child = host.finish(
            host.spawn("result(time.time_ns()); call(p.Fork(2)); result(1)")
        )
    assert parent.exit.error == ""
    assert child.results == [] and "behaved differently" in child.exit.error


def test_the_portable_pool_imports_nothing_of_linux():
    assert (
        printed_by("""
import subprocess, sys
blocked = "import sys; sys.modules.update(fcntl=None, resource=None); "
check = "import vllm_aici.sandbox.host.portable, vllm_aici.sandbox.host.replay; print('fine')"
subprocess.run([sys.executable, "-c", blocked + check])
""")
        == "fine\n"
    )


def job(function, data, timeout_s=TIMEOUT_S):
    return run_job(function, data, Config(), timeout_s=timeout_s, memory_mb=64)


def test_a_job_returns_its_result():
    assert job("base64:b16encode", b"\xab" * (1 << 20)) == b"AB" * (1 << 20)
    assert job("builtins:eval", b"__import__('colorsys').__name__.encode()") == b"colorsys"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        (f"open({os.fspath(__file__)!r})", "PermissionError"),
        ("b'x' * (80 << 20)", "more memory than 64 MiB"),
        ("__import__('ctypes').string_at(8)", "signal 11"),
    ],
)
def test_a_job_is_jailed_and_its_failure_is_named(source, cause):
    with pytest.raises(ControllerError, match=cause):
        job("builtins:eval", source.encode())


def test_a_job_has_a_time_limit():
    with pytest.raises(ControllerError, match="longer than 1 s"):
        job("builtins:exec", b"while True: pass", timeout_s=1)

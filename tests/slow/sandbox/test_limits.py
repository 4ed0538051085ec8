import time
import zipfile

import pytest

from tests.guests import BURN, PROMPT, TIMEOUT_S, Host, eventually, is_gone, start
from vllm_aici import protocol as p

DEAF = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"


@pytest.fixture(scope="module")
def host():
    with Host(step_cpu_ms=200, init_timeout_ms=1500, memory_mb=64) as host:
        yield host


def test_cpu_below_the_limit_for_each_answer(host):
    assert host.values(BURN + "for _ in range(4): call(p.Idle()); burn(180)\nresult(1)") == [1]


def test_cpu_above_the_limit_gives_a_traceback(host):
    error = host.run(BURN + "call(p.Idle())\nburn(230)").exit.error
    assert '"main.py", line 6' in error and "--aici-step-cpu-ms" in error
    assert "vllm_aici" not in error


def test_an_endless_loop_fails_that_fork_alone(host):
    source = "if call(p.Fork(2)).seq_id:\n    while True: pass"
    parent, child = host.finish(host.spawn(source))
    assert parent.exit.error == ""
    assert "line 3" in child.exit.error and "--aici-step-cpu-ms" in child.exit.error


def test_queries_do_not_renew_the_budget(host):
    source = BURN + "call(p.Idle())\nfor _ in range(9): call(p.ReadVar('x')); burn(100)"
    assert "--aici-step-cpu-ms" in host.run(source).exit.error


def test_cpu_burnt_after_answering_is_caught_while_nobody_polls(host):
    guest = host.spawn(DEAF + "channel.send(p.Idle()); channel.flush()\nwhile True: pass")
    assert host.next(guest) == p.Idle()
    host.woken.clear()
    assert host.woken.wait(TIMEOUT_S)
    assert is_gone(guest.process.pid)
    end = host.next(guest)
    assert end.killed and "--aici-step-cpu-ms" in end.error


def test_the_first_answer_may_take_more_than_a_later_one(host):
    assert host.values(BURN + "burn(250); call(p.Idle()); result(1)") == [1]


def test_a_first_answer_below_the_limit(host):
    assert host.values("time.sleep(1.2); call(p.Idle()); result(1)") == [1]


@pytest.mark.parametrize(
    "source",
    ["time.sleep(2.5)", "while True: pass", "while True: call(p.ReadVar('')); time.sleep(.2)"],
)
def test_a_first_answer_above_the_limit_gives_a_traceback(host, source):
    error = host.run(source).exit.error
    assert "line 2" in error and "--aici-init-timeout-ms" in error


def test_a_guest_that_ignores_its_alarm_is_killed(host):
    end = host.run(DEAF + "time.sleep(99)").exit
    assert end.killed and "--aici-init-timeout-ms" in end.error


def test_a_guest_that_neither_works_nor_answers(host):
    end = host.run("call(p.Idle()); time.sleep(99)").exit
    assert end.killed and "no answer for 3 s" in end.error


def test_waiting_for_the_host_never_counts(host):
    unanswered = host.spawn("call(p.ReadVar('x')); call(p.Idle())")
    host.next(unanswered)
    unread = host.spawn("call(p.Idle())")
    blocked = host.spawn("channel.send(p.Log('x' * (2 << 20))); call(p.Idle())")
    unsent = host.spawn("call(p.Idle())", arg="x" * (2 << 20))
    time.sleep(2.5)
    unanswered.send(p.Variable(None, 0))
    for guest in (unanswered, unread, blocked, unsent):
        assert host.finish(guest)[0].exit == p.Exit()


def test_memory_below_the_limit(host):
    assert host.values("result(len(b'x' * (58 << 20)) >> 20)") == [58]


@pytest.mark.parametrize(
    "source",
    [
        "x = b'x' * (66 << 20); sorted('ab')",
        "x = bytes(1 << 30)",
        "x = []\nwhile True: x.append(str(len(x)) * 40)",
        "x = None\nwhile True: x = (x, bytes(300))",
    ],
)
def test_memory_above_the_limit_gives_a_traceback(host, source):
    error = host.run(source).exit.error
    assert f"line {2 + source.count(chr(10))}" in error and "--aici-memory-mb" in error


@pytest.mark.parametrize("size", [0, 100, 300])
def test_memory_that_runs_out_between_two_ticks_gives_a_traceback(host, size):
    error = host.run(f"""
        import signal; x = b'x' * (40 << 20)
        signal.setitimer(signal.ITIMER_PROF, 0); signal.getsignal(signal.SIGPROF)(0, None)
        while True: x = (x, bytes({size}))
    """).exit.error
    assert "line 4" in error and "--aici-memory-mb" in error and "During handling" not in error


def test_a_guest_that_uses_up_its_reserve_still_reports_it(host):
    end = host.run(DEAF + "x = None\nwhile True: x = (x, bytes(300))").exit
    assert not end.killed and "--aici-memory-mb" in end.error


def test_a_memory_error_that_python_loses_is_named(host):
    error = host.run("raise SystemError('error return without exception set')").exit.error
    assert "--aici-memory-mb" in error


def test_read_only_memory_counts(host):
    end = host.run("""
        libc = ctypes.CDLL(None)
        held = []
        for _ in range(16):
            held.append(b'x' * (8 << 20))
            page = ctypes.c_void_p(id(held[-1]) + 8191 & ~4095)
            assert libc.mprotect(page, (8 << 20) - 8192, 1) == 0
        time.sleep(99)
    """).exit
    assert end.killed and "--aici-memory-mb" in end.error


def test_a_stored_program_is_not_counted(host, tmp_path):
    path = tmp_path / "code"
    path.write_bytes(bytes(100 << 20))  # an archive may begin with anything
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("main.py", start("result(len(b'x' * (58 << 20)) >> 20)").program.source)
    program = p.Program("python", "code.zip", path=str(path))
    (outcome,) = host.finish(host.pool.spawn(p.Start(program, "", PROMPT, p.RequestInfo(9))))
    assert (outcome.exit.error, outcome.results) == ("", [58])


def test_the_largest_run_fails_when_all_together_are_over():
    hold = "x = b'x' * ({} << 20); call(p.Idle())"
    with Host(total_memory_mb=180) as host:
        # Pages that forks share count once, or this run alone would be over.
        large = host.spawn("x = b'x' * (80 << 20); call(p.Fork(3)); call(p.Idle())")
        host.next(large)
        forks = [large, *large.fork([p.Forked(i, [0, 1, 2]) for i in range(3)])]
        small = host.spawn(hold.format(40))
        assert [host.next(guest) for guest in (*forks, small)] == [p.Idle()] * 4
        eventually(lambda: small.process.memory > 30 << 20)
        assert host.pool.poll(0.3) == []

        last = host.spawn(hold.format(70))
        for guest in forks:
            assert "--aici-total-memory-mb" in host.next(guest).error
        small.send(p.Resumed())
        assert host.finish(small)[0].exit == host.finish(last)[0].exit == p.Exit()

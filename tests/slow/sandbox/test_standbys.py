"""The standbys of shared workers, on the real jail."""

import os
import signal
import time

import psutil
import pytest

from tests.guests import TIMEOUT_S, Host, eventually, is_gone, processes_in_group
from tests.players import LETTERS, player, worker_pid
from vllm_aici.config import Config
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.host.history import History
from vllm_aici.sandbox.host.pool import JailedPool
from vllm_aici.sandbox.host.replay import ReplayPool
from vllm_aici.sandbox.host.shared import SharedPool
from vllm_aici.sandbox.timing import MAX_REPLAY_S
from vllm_aici.vocabulary import byte_spec

TOKEN_S = 0.004  # within a task's allowance
# Each token has another mask than the last, and depends on all the tokens so far.
SLOW = f"""\
for _ in range(int(aici.get_arg())):
    end = time.thread_time() + {TOKEN_S}
    while time.thread_time() < end: pass
    last = chr(98 + sum(text.encode()) % 23)
    text += await aici.gen_text(regex=f"[a-{{last}}]")
"""
CRASH = "if isolation.is_shared: ctypes.string_at(0)"


def slow_text(length):
    text = ""
    for _ in range(length):
        text += chr(98 + sum(text.encode()) % 23)
    return text


@pytest.fixture(scope="module")
def shared_host():
    with Host(shared_workers=1) as host:
        yield host


@pytest.fixture
def host(shared_host):
    """Each test must leave its worker alone in its process group."""
    yield shared_host
    pid = worker_pid(shared_host)
    eventually(lambda: processes_in_group(os.getpgid(pid)) == [pid])


@pytest.fixture
def replayed(monkeypatch):
    """How many replies each task that is started or resumed is given."""
    counts = []

    def record(history, place=0, since=History.since):
        splitter = frames.Splitter()
        splitter.buffer += (replies := since(history, place))
        counts.append(len(list(iter(splitter.take, None))))
        return replies

    monkeypatch.setattr(History, "since", record)
    return counts


def worker(host):
    (only,) = host.pool.workers.values()
    return only


def play(players, steps):
    for _ in range(steps):
        for each in players:
            each.play(1)


def long_runs(host, length, steps):
    players = [player(host, SLOW, str(length)) for _ in range(3)]
    play(players, steps)
    return players


def poll_until(host, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        host.listen(0.01)


def settle(host):
    """Wait until the worker sleeps, so that no run is suspected if it dies."""
    poll_until(host, lambda: not worker(host).due and not worker(host).standbys.ordered)


def standby_pid(host):
    settle(host)
    process = worker(host).standbys.latest.guest.process
    eventually(lambda: process.pid)
    return process.pid


def kill_worker(host):
    lost = worker(host)
    os.kill(worker_pid(host), signal.SIGKILL)
    poll_until(host, lambda: lost not in host.pool.workers.values())


def assert_right(players, length):
    text = slow_text(length)
    for each in players:
        assert (each.play().result, each.written) == ([text, True], text.encode())


def test_short_runs_cause_no_standby(host):
    before = worker(host).standbys.latest
    for _ in range(12):  # together they are well over the threshold
        each = player(host, SLOW, "10").play(9)
        assert worker(host).standbys.latest is before and not worker(host).standbys.ordered
        assert_right([each], 10)


@pytest.mark.parametrize("steps", [40, 160])
def test_what_is_replayed_does_not_grow_with_the_runs(host, replayed, steps):
    players = long_runs(host, steps + 5, steps)
    heir = standby_pid(host)
    kill_worker(host)
    play(players, 2)
    assert worker_pid(host) == heir
    # A copy is ordered at a report, when each run may have one more reply on its way.
    assert sum(replayed) <= MAX_REPLAY_S / TOKEN_S + 3 * len(players)
    assert_right(players, steps + 5)


@pytest.mark.parametrize("trouble", [CRASH, "while isolation.is_shared: pass"])
def test_a_suspect_that_the_standby_holds_moves_out_alone(host, trouble):
    culprit = player(host, f"print('once')\n{LETTERS}{trouble}\n{LETTERS}").play(1)
    players = long_runs(host, 40, 30)
    heir = standby_pid(host)
    assert worker(host).standbys.holds(culprit.guest.task.key)
    assert (culprit.play().result, culprit.written) == (["cficfi", False], b"cficfi")
    assert culprit.logs == "once\n"
    assert_right(players, 40)
    assert worker_pid(host) == heir


def test_long_runs_outlast_one_crash_after_another(host, replayed):
    players = long_runs(host, 70, 60)
    for _ in range(5):
        heir = standby_pid(host)
        assert player(host, CRASH).play().result == ["", False]
        assert worker_pid(host) == heir
        play(players[1:], 1)  # the first rests through them all
    assert_right(players, 70)
    assert max(replayed) < 40


def test_runs_that_began_or_ended_since_the_copy(host):
    ended = player(host, LETTERS).play(1)
    players = long_runs(host, 40, 30)
    heir = standby_pid(host)
    ended.play()
    late = player(host, LETTERS).play(1)
    settle(host)
    kill_worker(host)
    assert (late.play().result, late.written) == (["cfi", True], b"cfi")
    assert_right(players, 40)
    assert worker_pid(host) == heir


def test_turns_that_were_waiting_at_the_copy_are_heard_once(host, replayed):
    culprit = player(host, LETTERS + CRASH).play(2)
    players = long_runs(host, 40, 30)
    settle(host)
    os.kill(pid := worker_pid(host), signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    play([culprit, *players], 1)
    host.pool._copy(worker(host))  # the replies and the order are read together
    replayed.clear()
    os.kill(pid, signal.SIGCONT)
    assert culprit.play().result == ["cfi", False]
    assert_right(players, 40)
    assert replayed[1:] == [0] * len(players)  # the first is the culprit's


def test_a_delegated_job_goes_on_in_the_standby(host, replayed):
    job = player(host, LETTERS, "([a-c]-[d-f]){6}", builtin=False).play(8)
    players = long_runs(host, 40, 30)
    heir = standby_pid(host)
    kill_worker(host)
    replayed.clear()
    assert (job.play().result[0], job.written) == (6 * "c-f", 6 * b"c-f")
    assert replayed == [1] and worker_pid(host) == heir
    assert_right(players, 40)


def test_no_cached_grammar_crosses_a_salt_in_a_standby(host):
    body = """\
from vllm_aici.generation import compiled as cache
compiled, real = [], cache.LLMatcher
cache.LLMatcher = lambda *args, **kwargs: compiled.append(1) or real(*args, **kwargs)
aici.RegexConstraint(aici.get_arg())
cache.LLMatcher, text = real, len(compiled)
"""
    assert player(host, body, "se+cret", salt="a").play().result == [1, True]
    players = long_runs(host, 35, 30)
    settle(host)
    kill_worker(host)
    assert [player(host, body, "se+cret", salt=salt).play().result[0] for salt in "ba"] == [1, 0]
    assert_right(players, 35)


@pytest.mark.parametrize("noticed", [False, True])
def test_without_its_standby_a_worker_is_replayed_in_full(host, replayed, noticed):
    players = long_runs(host, 40, 30)
    os.kill(pid := standby_pid(host), signal.SIGKILL)
    if noticed:
        poll_until(host, lambda: worker(host).standbys.latest.guest.ended)
    kill_worker(host)
    assert_right(players, 40)
    assert is_gone(pid) and max(replayed) >= 30


def test_a_dead_standby_is_replaced(host):
    players = long_runs(host, 65, 30)
    os.kill(killed := standby_pid(host), signal.SIGKILL)
    play(players, 30)
    assert standby_pid(host) != killed
    assert_right(players, 65)


def test_where_forks_are_replayed_there_is_no_standby():
    """The full replay takes longer than one answer may, which is no fault of the worker."""
    config = Config(spare_sandboxes=2, shared_workers=1, step_cpu_ms=300)
    jailed = JailedPool(byte_spec(), config, lambda: None)
    with Host(SharedPool(jailed, ReplayPool(jailed), config)) as host:
        players = long_runs(host, 85, 80)
        settle(host)
        assert processes_in_group(pid := worker_pid(host)) == [pid]
        kill_worker(host)
        play(players, 2)
        assert_right(players, 85)


def fill_worker(host):
    """Start runs that hold 100 MiB together.

    A virtual machine can take so long to map that much that one run would have to move out.
    """
    # The worker's growth is measured again only once it has used more CPU time.
    spin = "end = time.thread_time() + 0.01\nwhile time.thread_time() < end: pass\n"
    holders = [player(host, "x = b'x' * (5 << 20)\n" + spin + LETTERS).play(1) for _ in range(20)]
    eventually(lambda: worker(host).guest.process.growth > 100 << 20)
    return holders


def test_a_nearly_full_worker_is_not_copied():
    with Host(shared_workers=1, memory_mb=32) as host:
        fill_worker(host)
        settle(host)
        while_filling = worker(host).standbys.latest
        players = long_runs(host, 35, 30)
        settle(host)
        assert worker(host).standbys.latest is while_filling
        assert_right(players, 35)


def test_a_standbys_memory_counts_and_is_the_first_to_go():
    hold = "x = b'x' * (100 << 20)\n"
    with Host(shared_workers=1, total_memory_mb=240) as host:
        holders = fill_worker(host)
        players = long_runs(host, 35, 30)
        pid, standby = worker_pid(host), standby_pid(host)
        private = host.spawn(hold + "call(p.Idle())")
        poll_until(host, lambda: is_gone(standby))
        assert host.finish(private)[0].exit.error == ""
        assert all(holder.play().result == ["cfi", True] for holder in holders)
        assert_right(players, 35)
        assert worker_pid(host) == pid


def test_standbys_leave_no_process_or_descriptor():
    me = psutil.Process()
    children, fds = set(me.children()), me.num_fds()
    with Host(shared_workers=1, spare_sandboxes=0) as host:
        player(host, LETTERS).play()
        idle = me.num_fds(), psutil.Process(worker_pid(host)).num_fds()
        players = long_runs(host, 75, 50)
        settle(host)
        kill_worker(host)
        assert_right(players, 75)
        heir = psutil.Process(worker_pid(host))
        poll_until(host, lambda: (me.num_fds(), heir.num_fds()) == idle)
        eventually(lambda: len(set(me.children()) - children) == 2)  # with the zygote
        long_runs(host, 75, 30)
        standby_pid(host)
    assert (set(me.children()), me.num_fds()) == (children, fds)

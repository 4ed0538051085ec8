import os

import pytest

from tests.guests import Host, eventually, is_gone, start
from vllm_aici import protocol as p
from vllm_aici.sandbox.host.watchdog import available_memory
from vllm_aici.sandbox.linux.jail import probe


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


def test_the_pool_uses_the_layers_that_work(host):
    assert "seccomp" in host.pool.layers
    assert host.pool.layers == [layer for layer, problem in probe().items() if not problem]


def test_forks_copy_state_and_then_part(host):
    assert host.values("""
        path = []
        for count in (3, 2):
            path.append(call(p.Fork(count)).seq_id)
        result(path)
    """) == [[0, 0], [1, 0], [1, 1], [2, 0], [2, 1], [0, 1]]


def test_random_differs_between_runs_and_forks_and_repeats_with_a_seed(host):
    source = "call(p.Fork(2)); call(p.Fork(2)); result(random.random())"
    assert len({*host.values(source), *host.values(source)}) == 8
    seeded = host.values(source, seed=0)
    assert len(set(seeded)) == 4
    assert host.values(source, seed=0) == seeded != host.values(source, seed=1)


def test_lazy_imports_work(host):
    assert {"asyncio", "json", "regex"} <= set(host.pool.modules)
    assert host.values("""
        import asyncio, dataclasses, datetime, decimal, fractions, hashlib, jinja2, regex, typing
        result([
            datetime.datetime.strptime("2020 Feb", "%Y %b").month,
            str(decimal.Decimal(1) / 8),
            "日".encode("shift_jis").hex(),
            regex.findall(r"\\p{Greek}+", "a βγ"),
            jinja2.Template("{{ 1 + 1 }}").render(),
        ])
    """) == [[2, "0.125", "93fa", ["βγ"], "2"]]


def test_large_messages_go_both_ways(host):
    guest = host.spawn("call(p.Ask(call(p.Ask(b'ab' * (8 << 20))).json))")
    asked = host.next(guest)
    assert asked == p.Ask(b"ab" * (8 << 20))
    guest.send(p.Answered(asked.json[::-1]))
    assert host.next(guest) == p.Ask(b"ba" * (8 << 20))
    guest.kill()


def test_a_program_in_a_file(host, tmp_path):
    inline = start("result(7)")
    path = tmp_path / "code"
    from_file = p.Start(
        p.Program("python", "main.py", path=str(path)), "", inline.prompt, inline.request
    )
    assert "No such file" in host.next(host.pool.spawn(from_file)).error
    path.write_bytes(inline.program.source)
    assert host.finish(host.pool.spawn(from_file))[0].results == [7]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (r"channel.write(b'\1\0\0\0\xc1')", "malformed message"),
        (r"channel.write(b'\xff\xff\xff\xff')", "over the limit of 17 MiB"),
        (r"channel.write(b'\x09\0\0\0half'); os._exit(5)", "exited with status 5"),
        (r"channel.write(b'\6\0\0\0\x91\xa4Idle' * 2)", "before reading the last reply"),
        ("ctypes.string_at(8)", "signal 11"),
        ("channel._socket.close(); time.sleep(99)", "closed its connection"),
    ],
)
def test_a_fault_fails_that_fork_alone_after_its_logs(host, action, cause):
    parent, child = host.finish(
        host.spawn(f"""
            if call(p.Fork(2)).seq_id:
                channel.send(p.Log("last words")); channel.flush()
                {action}
                time.sleep(99)
            call(p.Idle())
        """)
    )
    assert parent.exit == p.Exit()
    assert child.logs == "last words"
    assert child.exit.killed and cause in child.exit.error and not child.exit.server_fault


def test_an_oversized_message_raises_in_the_controller(host):
    error = host.run("channel.send(p.SetPrompt([0] * (4 << 20)))").exit.error
    assert "line 2" in error and "ValueError" in error and "3 MiB" in error


def test_a_flood_is_read_a_little_at_a_time(host):
    guest = host.spawn("while True: channel.send(p.Log(''))")
    host.next(guest)
    sizes = [len(host.pool.poll(0)) for _ in range(20)]
    guest.kill()
    assert max(sizes) <= 32
    assert 0 in sizes  # it was made to rest, though its socket never ran dry


def test_a_killed_guest_is_silent_and_reaped_and_its_forks_live_on(host):
    guest = host.spawn("call(p.Fork(2)); call(p.Idle()); result(1)")
    host.next(guest)
    (child,) = guest.fork([p.Forked(0, [0, 1]), p.Forked(1, [0, 1])])
    assert host.next(guest) == host.next(child) == p.Idle()
    guest.kill()
    guest.send(p.Resumed())
    eventually(lambda: is_gone(guest.process.pid))
    assert host.pool.poll(0.0005) == []
    child.send(p.Resumed())
    assert host.finish(child)[0].results == [1]


def test_guests_yield_to_the_engine(host):
    guest = host.spawn("call(p.Idle())")
    host.next(guest)
    eventually(lambda: guest.process.pid)
    assert os.sched_getscheduler(guest.process.pid) == os.SCHED_BATCH
    assert os.getpriority(os.PRIO_PROCESS, guest.process.pid) == min(os.nice(0) + 5, 19)
    guest.kill()


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/pod/box", "pod/memory.max"), ("4:memory:/docker/x", "memory/memory.limit_in_bytes")],
)
def test_the_memory_default_heeds_a_container(tmp_path, membership, limit_file):
    for name, text in {
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/pod/box/memory.max": "max",
        f"sys/fs/cgroup/{limit_file}": "4096",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == 4096

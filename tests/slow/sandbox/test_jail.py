"""What a controller cannot do, to files, listeners and processes that these tests make."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile

import pytest

from tests.guests import TIMEOUT_S, Host, eventually, processes_in_group
from vllm_aici import protocol as p
from vllm_aici.config import Config, key_digest
from vllm_aici.sandbox.host import open_portable_pool
from vllm_aici.vocabulary import byte_spec

SECRET = secrets.token_hex(16)
ADMIN_KEY = key_digest(SECRET)

ATTEMPTS = """
import mmap, resource, signal, socket, subprocess
libc = ctypes.CDLL(None)
path, port, pid = json.loads({target!r})

def c(status):
    if status < 0: raise OSError

def spawn():
    if os.fork() == 0: os._exit(0)

def c_spawn():
    child = libc.fork()
    if child == 0: os._exit(0)
    c(child)

attempts = dict(
    read=lambda: open(path).read(),
    write=lambda: open(path + ".new", "w").close(),
    stat=lambda: os.stat(path),
    listdir=lambda: os.listdir(os.path.dirname(path)),
    chmod=lambda: os.chmod(path, 0o600),
    connect=lambda: socket.socket().connect(("127.0.0.1", port)),
    execute=lambda: subprocess.run([sys.executable, "-c", ""]),
    signal=lambda: os.kill(pid, signal.SIGCONT),
    fork=spawn,
    others_limits=lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE),
    others_clock=lambda: time.clock_gettime(~pid << 3 | 2),
    leave_group=lambda: os.setpgid(0, 0),
    share_memory=lambda: mmap.mmap(-1, 4096),
    thread=lambda: __import__("threading").Thread().start(),
    environment=lambda: os.environ["AICI_TEST_SECRET"],
    c_open=lambda: c(libc.open(path.encode(), 0)),
    c_socket=lambda: c(libc.socket(2, 1, 0)),
    c_signal=lambda: c(libc.kill(pid, signal.SIGCONT)),
    c_fork=c_spawn,
    c_environment=lambda: c(0 if libc.getenv(b"AICI_TEST_SECRET") else -1),
)
worked = dict()
for name, attempt in attempts.items():
    try:
        attempt()
        worked[name] = True
    except (OSError, KeyError, RuntimeError):
        worked[name] = False
result(worked)
"""


@pytest.fixture(scope="module")
def host():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AICI_TEST_SECRET", SECRET)
        with Host(admin_key=ADMIN_KEY) as host:
            yield host


def test_what_works_outside_the_jail_fails_inside(host, tmp_path):
    path = tmp_path / "file"
    path.write_text("private")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        target = json.dumps([str(path), listener.getsockname()[1], bystander.pid])
        source = ATTEMPTS.format(target=target)
        (inside,) = host.values(source)
        assert os.listdir(tmp_path) == ["file"]
        with Host(open_portable_pool(byte_spec(), Config())) as unjailed:
            (outside,) = unjailed.values(source)
    assert inside == dict.fromkeys(inside, False)
    assert outside == dict.fromkeys(inside, True)


def test_a_guest_has_no_privileges_and_only_its_own_descriptors(host):
    guest = host.spawn("call(p.Fork(2)); call(p.Idle())")
    host.next(guest)
    for each in (guest, *guest.fork([p.Forked(0, [0, 1]), p.Forked(1, [0, 1])])):
        host.next(each)
        eventually(lambda: each.process.pid)  # noqa: B023
        folder = f"/proc/{each.process.pid}"
        held = [os.readlink(f"{folder}/fd/{fd}")[:7] for fd in os.listdir(f"{folder}/fd")]
        assert sorted(held) == ["/dev/nu"] * 3 + ["socket:"] * 2
        with open(f"{folder}/status") as file:
            status = dict(line.split(":", 1) for line in file)
        assert [int(status[key], 16) for key in ("CapPrm", "NoNewPrivs", "Seccomp")] == [0, 1, 2]
        each.kill()


def test_every_listed_module_imports(host):
    source = f"for name in {host.pool.modules}: __import__(name)\nresult(1)"
    assert host.values(source) == [1]


def test_a_guest_is_told_no_process_ids(host):
    assert (
        host.values("""
        import threading
        call(p.Fork(2))
        result([os.getpid(), os.getppid(), threading.get_native_id()])
    """)
        == [[0, -1, 0]] * 2
    )


def test_a_guests_memory_holds_nothing_of_the_server_or_other_runs(host):
    others = secrets.token_hex(16)
    for _ in range(4):  # more than the guests that are made in advance
        assert host.values(f"result({others!r})", arg=others) == [others]
    own = secrets.token_hex(16)
    guest = host.spawn("call(p.Idle())", arg=own)
    host.next(guest)
    eventually(lambda: guest.process.pid)
    memory = bytearray()
    folder = f"/proc/{guest.process.pid}"
    with open(f"{folder}/maps") as maps, open(f"{folder}/mem", "rb", buffering=0) as mem:
        for span, access, *_ in map(str.split, maps):
            if access.startswith("rw"):
                low, high = (int(address, 16) for address in span.split("-"))
                memory += os.pread(mem.fileno(), high - low, low)
    guest.kill()
    assert [text.encode() in memory for text in (own, others, SECRET, ADMIN_KEY)] == [
        *(True, False, False, False)
    ]


def test_a_fork_needs_a_grant_and_a_grant_is_for_one_fork(host):
    source = "from vllm_aici.sandbox.linux import syscalls\n"
    source += "call(p.Fork(2)); syscalls.fork_sibling(); result(1)"
    for outcome in host.finish(host.spawn(source)):
        assert outcome.results == []
        assert "without the server's grant" in outcome.exit.error


def test_a_fork_that_hides_is_killed(host):
    guest = host.spawn(
        "channel._become_copy = lambda *fds: time.sleep(999); call(p.Fork(2)); call(p.Idle())"
    )
    host.next(guest)
    (child,) = guest.fork([p.Forked(0, [0, 1]), p.Forked(1, [0, 1])])
    assert host.next(guest) == p.Idle()
    assert len(processes_in_group(guest.process.pid)) == 2
    assert host.next(child).killed
    eventually(lambda: processes_in_group(guest.process.pid) == [guest.process.pid])
    guest.kill()


def test_a_guest_cannot_cut_its_lifeline_or_raise_its_limits(host):
    assert host.values("""
        import resource
        libc = ctypes.CDLL(None)
        unlimited = (ctypes.c_long * 2)(-1, -1)
        result([libc.close(3), libc.dup2(0, 3), libc.fcntl(3, 4, 0)])
        result(libc.setrlimit(resource.RLIMIT_DATA, unlimited))
    """) == [[-1, -1, -1], -1]


def test_all_this_holds_for_an_ordinary_user():
    # The one capability lets that user read a Python that root has installed for itself.
    demote = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    demote += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    demote = demote if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as folder:
        if demote:
            os.chown(folder, 65534, 65534)
        options = ["-q", "-p", "no:cacheprovider", "--noconftest", f"--basetemp={folder}/base"]
        tests = subprocess.run(
            [*demote, sys.executable, "-m", "pytest", *options, __file__, "-k", "not ordinary"],
            env={**os.environ, "HOME": folder, "HYPOTHESIS_STORAGE_DIRECTORY": folder},
            capture_output=True,
            text=True,
            timeout=5 * TIMEOUT_S,
        )
    assert tests.returncode == 0, tests.stdout + tests.stderr

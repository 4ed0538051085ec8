"""Drives a sandbox pool with programs that speak the protocol themselves."""

import contextlib
import json
import os
import textwrap
import threading
import time
from array import array

import psutil

from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.sandbox.host import open_pool
from vllm_aici.vocabulary import byte_spec

TIMEOUT_S = 60

# One line, so that line 2 of a traceback is the first of a test's program.
PRELUDE = (
    "import ctypes, gc, json, os, random, sys, time; from vllm_aici import protocol as p; "
    "from vllm_aici.sandbox.child.channel import StreamChannel; "
    "channel = next(o for o in gc.get_objects() if isinstance(o, StreamChannel)); "
    "call = lambda message: (channel.send(message), channel.receive())[1]; "
    "result = lambda value: channel.send(p.SetResult(json.dumps(value).encode())); "
    "done = lambda: (channel.send(p.Exit()), channel.flush(), channel.read())\n"
)
BURN = """
def burn(ms):
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end: pass
"""


PROMPT = array("i", [1]).tobytes()


def start(source, seed=None, arg=""):
    code = PRELUDE + textwrap.dedent(source).strip("\n") + "\ndone()\n"
    return p.Start(
        p.Program("python", "main.py", code.encode()), arg, PROMPT, p.RequestInfo(9, seed=seed)
    )


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_gone(pid):
    """Whether it has ended and been reaped."""
    return not os.path.exists(f"/proc/{pid}")


def processes_in_group(pgid):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == pgid:
                found.append(pid)
    return found


class Outcome:
    def __init__(self):
        self.results = []
        self.logs = ""
        self.exit = None


class Host:
    def __init__(self, pool=None, **options):
        self.woken = threading.Event()
        config = Config(**{"spare_sandboxes": 2, "shared_workers": 0, **options})
        self.pool = pool or open_pool(byte_spec(), config, self.woken.set)
        self._inbox = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.pool.close()

    def spawn(self, source, **options):
        return self.pool.spawn(start(source, **options))

    def listen(self, timeout_s):
        for sender, message in self.pool.poll(timeout_s):
            self._inbox.setdefault(sender, []).append(message)

    def next(self, guest):
        deadline = time.monotonic() + TIMEOUT_S
        while not self._inbox.get(guest):
            assert time.monotonic() < deadline, "timed out"
            self.listen(0.1)
        return self._inbox[guest].pop(0)

    def finish(self, guest):
        """Grant all that it asks until it ends. Return an outcome for it and each of its forks."""
        outcome, children = Outcome(), []
        while outcome.exit is None:
            match message := self.next(guest):
                case p.SetResult():
                    outcome.results.append(json.loads(message.json))
                case p.Log():
                    outcome.logs += message.text
                case p.Exit():
                    outcome.exit = message
                case p.Fork():
                    ids = list(range(message.count))
                    children += guest.fork([p.Forked(i, ids) for i in ids])
                case p.ReadVar():
                    guest.send(p.Variable(None, 0))
                case p.Idle() | p.Ask():
                    guest.send(p.Resumed())
        return [outcome, *(each for child in children for each in self.finish(child))]

    def run(self, source, **options):
        (outcome,) = self.finish(self.spawn(source, **options))
        return outcome

    def values(self, source, **options):
        """The results of a run that must succeed, fork after fork."""
        outcomes = self.finish(self.spawn(source, **options))
        assert [outcome.exit.error for outcome in outcomes] == [""] * len(outcomes)
        return [value for outcome in outcomes for value in outcome.results]

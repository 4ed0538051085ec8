"""Replays of long replies: from their text, and under no limit on their length."""

import os
import random
import signal
from contextlib import closing

import pytest

from aici_bench.workloads.long_replies import LOSSES, Desk
from pyaici import testing
from tests.guests import BURN, Host
from tests.players import LETTERS, player, worker_pid
from vllm_aici.config import Config
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.host import open_portable_pool
from vllm_aici.sandbox.host.history import History
from vllm_aici.sandbox.host.pool import JailedPool
from vllm_aici.sandbox.host.replay import ReplayPool
from vllm_aici.sandbox.host.shared import SharedPool
from vllm_aici.vocabulary import Vocabulary, byte_spec


@pytest.fixture
def replays(monkeypatch):
    """The replies of each replay, but for empty ones."""
    seen = []

    def record(history, place=0, since=History.since):
        splitter = frames.Splitter()
        splitter.buffer += (encoded := since(history, place))
        if encoded:
            seen.append([frames.decode_reply(body) for body in iter(splitter.take, None)])
        return encoded

    monkeypatch.setattr(History, "since", record)
    return seen


@pytest.mark.parametrize("fate", LOSSES)
def test_a_long_reply_resumes_from_its_text(replays, fate):
    with closing(Desk(Vocabulary(byte_spec()), Config(spare_sandboxes=2))) as desk:
        written = desk.write(4000, LOSSES[fate])  # it checks the text
    assert written.rewinds == 4 and written.has_moved_out == (fate == "moved out")
    assert bool(replays) == bool(LOSSES[fate])
    assert all(len(replies) < written.tokens / 20 for replies in replays)
    if written.has_moved_out:
        assert sum(len(getattr(reply, "tokens", ())) for reply in replays[-1]) > 3500


ITEMS = {"type": "array", "items": {"enum": ["ab", "ba", "abba", 7]}, "minItems": 12}
UNIQUE = {"type": "array", "items": {"type": "string", "pattern": "^[ab]{1,5}$"}, "maxItems": 10}
DELEGATES = f"""
import pyaici.server as aici
async def main():
    await aici.FixedTokens("<")
    aici.set_result(await aici.gen_text(json={UNIQUE | {"uniqueItems": True}!r}, max_tokens=90))
    await aici.gen_text(regex="[ab]{{5}}")
aici.start(main())
"""
PROGRAMS = {
    "forced text": [{"name": "json", "arg": {"schema": ITEMS}}],
    "failed checks": [{"name": "json", "arg": {"schema": UNIQUE | {"uniqueItems": True}}}],
    "leases and a ban": [{"name": "ban-phrases", "arg": {"phrases": ["abab", "bb"]}}],
    "a ban and a schema": [
        {"name": "ban-phrases", "arg": {"phrases": ["aab", 'a","b']}},
        {"name": "json", "arg": {"schema": UNIQUE}},
    ],
    "a delegated job": DELEGATES,
}
SIZE, LIKELY = byte_spec().vocab_size, set(b'ab",[7')


def babble(tokens):
    """Logits that depend on all of the text, so that any slip changes what follows."""
    rng = random.Random(bytes(token % 256 for token in tokens))
    return [rng.random() + 9 * (token in LIKELY) for token in range(SIZE)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_is_the_same_wherever_it_moves_out(monkeypatch, replays, name):
    def run(moves_at):
        steps = iter(range(1 << 30))

        def reply(pool, task, message, reply=SharedPool.reply):
            if next(steps) >= moves_at:
                task.worker.drop(task.key)
                task.worker, task.workers_lost = None, 99
            reply(pool, task, message)

        with monkeypatch.context() as patch:
            patch.setattr(SharedPool, "reply", reply)
            result = testing.run(
                PROGRAMS[name],
                prompt=">",
                script=babble,
                max_tokens=100,
                temperature=0,
                openai=True,
            )
        return (result.reply, result.result, result.forks[0].error), next(steps)

    expected, count = run(moves_at=1 << 30)
    assert expected[0] and not expected[2] and not replays
    for moves_at in random.Random(0).sample(range(count), min(count, 8)):
        assert run(moves_at)[0] == expected, moves_at
    assert any(getattr(reply, "retold", False) for replies in replays for reply in replies)


SLOW = BURN + "for _ in range(40): call(p.Idle()); burn(40)\nresult(call(p.Fork(2)).seq_id)"


@pytest.mark.parametrize("portable", [False, True])
def test_a_replay_may_take_longer_than_any_one_answer(portable):
    config = Config(spare_sandboxes=2, init_timeout_ms=1000, step_cpu_ms=300)
    if portable:
        pool = open_portable_pool(byte_spec(), config)
    else:
        pool = ReplayPool(JailedPool(byte_spec(), config, lambda: None))
    with Host(pool) as host:
        assert host.values(SLOW) == [0, 1]


def test_a_guest_that_replays_nothing_gets_no_more_time():
    with Host() as host:
        source = "from vllm_aici.sandbox import frames\ncall(frames.Replaying())"
        assert host.run(source).exit.killed


def test_a_job_that_was_taken_back_is_replayed_in_a_fork():
    config = Config(spare_sandboxes=2, shared_workers=1)
    jailed = JailedPool(byte_spec(), config, lambda: None)
    with Host(SharedPool(jailed, ReplayPool(jailed), config)) as host:
        body = LETTERS + "text += str(await aici.fork(2))"
        each = player(host, body, "(<[a-c]>){9}", builtin=False).play(1)
        while each.guest.task:
            os.kill(worker_pid(host), signal.SIGKILL)
            each.play(1)
        assert each.play().result[0] == 9 * "<c>" + "0"
        assert [child.play().result[0] for child in each.children] == [9 * "<c>" + "1"]


def test_a_large_result_does_not_move_its_run_out():
    with Host(shared_workers=1) as host:
        assert player(host, LETTERS + "text *= 200_000").play().result == ["cfi" * 200_000, True]

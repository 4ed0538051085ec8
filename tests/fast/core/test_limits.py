"""Each limit that the core and the supervisor enforce, at its value and just beyond."""

import threading

import pytest

from tests.fast.core.rig import CONTEXT, Rig, force, submit, supervise
from vllm_aici import protocol as p
from vllm_aici.config import MAX_LOG_BYTES, MAX_PROGRAM_BYTES, MAX_VARIABLE_BYTES
from vllm_aici.core.run import dispatch
from vllm_aici.core.variables import ENTRY_BYTES
from vllm_aici.errors import Refusal


def test_forks():
    rig = Rig(max_forks=4)
    assert "--aici-max-forks" in rig.send(p.Fork(5))[0].message
    assert rig.send(p.Fork(4)) == {} and len(rig.forks) == 4
    assert isinstance(rig.send(p.Fork(2))[0], p.Refused)
    # Only live forks count.
    rig.send(p.Exit(), fork=1)
    assert rig.send(p.Fork(2)) == {} and len(rig.forks) == 5


def test_forks_in_all():
    rig = Rig(max_forks=2)
    for child in range(1, 128):
        assert rig.send(p.Fork(2)) == {}
        rig.send(p.Exit(), fork=child)
    assert "128 forks in all" in rig.send(p.Fork(2))[0].message


def test_gathered_values_shrink_with_the_number_of_forks():
    rig = Rig()
    rig.send(p.Fork(16))
    assert "65536 bytes" in rig.send(p.Gather(b"0".ljust(65537)))[0].message
    assert rig.send(p.Gather(b"0".ljust(65536))) == {}


def test_only_the_winning_result_is_kept():
    rig = Rig()
    rig.send(p.Fork(3))
    for fork, cancelled in (2, False), (1, False), (0, True):
        rig.send(p.SetResult(b"%d" % fork), p.Exit(cancelled=cancelled), fork=fork)
    assert rig.run.report().outcome.result == b"1"
    assert not any(fork.results for fork in rig.forks)


@pytest.mark.parametrize(("max_fuel", "reason"), [(8, None), (7, "aici-out-of-fuel")])
def test_fuel(max_fuel, reason):
    rig = Rig(prompt=b"p", max_fuel=max_fuel)
    rig.send(force(b"abc"), p.Sample())
    rig.draw(b"d")
    assert rig.run.usage.cost == 8 and rig.reasons == [reason]
    assert ("--aici-max-fuel" in rig.run.error) == bool(reason)


@pytest.mark.parametrize("loop", [[p.Idle()], [force(b"a"), force(b"", 1)], [p.Gather(b"0")]])
def test_a_loop_that_needs_no_model_runs_out_of_fuel(loop):
    rig = Rig(max_fuel=100)
    rig.send(*loop * 100)
    assert rig.reasons == ["aici-out-of-fuel"]


def test_calls_in_one_step(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_MESSAGES_PER_STEP", 10)
    rig = Rig()
    rig.send(*[p.ReadVar("x")] * 9, p.Idle(), *[p.ReadVar("x")] * 10)
    assert rig.reasons == [None]
    rig.send(p.ReadVar("x"))
    assert "more than 10 calls" in rig.run.error


def test_variables():
    rig = Rig()
    fits = bytes(MAX_VARIABLE_BYTES - ENTRY_BYTES - 1)
    assert isinstance(rig.send(p.WriteVar("x", fits + b"!"))[0], p.Refused)
    assert rig.send(p.WriteVar("x", fits)) == {0: p.Written(1)}
    for write in p.WriteVar("x", b"!", "Append"), p.WriteVar("", b""):
        assert str(MAX_VARIABLE_BYTES) in rig.send(write)[0].message
    assert rig.send(p.WriteVar("x", b""), p.WriteVar("y", b"room again")) == {0: p.Written(1)}


def test_logs_are_counted_in_bytes_over_all_forks():
    rig = Rig()
    rig.send(p.Fork(2), p.Log("é" * (MAX_LOG_BYTES // 2)))
    assert rig.reasons == [None, None]
    rig.send(p.Log("!"), fork=1)
    assert rig.reasons == [None, "fail"] and str(MAX_LOG_BYTES) in rig.run.error


@pytest.mark.parametrize("kind", [p.SetResult, p.Gather, p.Ask])
@pytest.mark.parametrize(("beyond", "reason"), [(0, None), (1, "fail")])
def test_json(kind, beyond, reason):
    rig = Rig()
    rig.send(kind(b"0".ljust(MAX_PROGRAM_BYTES + beyond)))
    assert rig.reasons == [reason]


@pytest.mark.parametrize(("max_tokens", "room"), [(5, 5), (1000, CONTEXT - 1)])
@pytest.mark.parametrize(("beyond", "reason"), [(0, None), (1, "length")])
def test_a_splice_past_max_tokens_or_the_context(max_tokens, room, beyond, reason):
    rig = Rig(max_tokens=max_tokens)
    rig.send(force(b"a" * (room + beyond)))
    assert rig.reasons == [reason] and not rig.run.error
    assert rig.result.forks[0].text == "a" * room


def test_a_score_must_leave_one_position():
    rig = Rig()
    assert isinstance(rig.send(p.Score([[1] * (CONTEXT - 1)]))[0], p.Refused)
    assert rig.send(p.Score([[1] * (CONTEXT - 2)])) == {}


def ask(supervisor):
    run = submit(supervisor)
    run.on_message(run.sequences[0], p.Ask(b"0"))
    supervisor.act(run)
    return run, supervisor._guests[run.sequences[0]]


def test_max_sequences_run_as_many_queue_and_the_next_is_refused():
    supervisor = supervise(max_sequences=2)
    runs = [submit(supervisor) for _ in range(4)]
    assert [bool(run.live) for run in runs] == [True, True, False, False]
    with pytest.raises(Refusal, match="--aici-max-sequences") as refusal:
        submit(supervisor)
    assert refusal.value.status == 429
    supervisor.abort(runs[0])
    submit(supervisor)
    assert [bool(run.live) for run in runs] == [False, True, True, False]


def test_an_ask_answered_in_time():
    supervisor = supervise()
    run, guest = ask(supervisor)
    (timer,) = supervisor._timers.values()
    assert timer.interval == 300
    assert supervisor.answer(run, 0, b"1") and timer.finished.is_set()
    assert guest.told == p.Answered(b"1")


def test_an_ask_that_times_out():
    woken = threading.Event()
    supervisor = supervise(woken.set, ask_timeout_s=0.001)
    run, guest = ask(supervisor)
    assert woken.wait(60)
    supervisor.pump()
    assert not supervisor.answer(run, 0, b"1")
    refused = guest.told
    assert refused.exception == "TimeoutError" and "--aici-ask-timeout-s" in refused.message


def test_a_timeout_after_the_run_has_ended_changes_nothing():
    woken = threading.Event()
    supervisor = supervise(woken.set, ask_timeout_s=0.001)
    run, _ = ask(supervisor)
    assert woken.wait(60)
    supervisor.abort(run)
    supervisor.changed.clear()
    supervisor.pump()
    assert not supervisor.changed

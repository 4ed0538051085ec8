"""Who gets a sandbox: new runs, forks, and runs that wait for a client."""

import random

import pytest

from tests.fast.core.rig import PROGRAM, submit, supervise
from vllm_aici import protocol as p
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.errors import Refusal

ASK = p.Ask(b"0")


def send(supervisor, run, message, fork=0):
    """Return what the fork is told at once, if anything."""
    guest = supervisor._guests[run.sequences[fork]]
    guest.told = None
    run.on_message(run.sequences[fork], message)
    supervisor.act(run)
    supervisor.admit()
    return guest.told


def test_runs_that_are_never_answered_keep_nobody_out():
    supervisor = supervise(max_sequences=128)
    told = []
    for _ in range(8):
        run = submit(supervisor)
        send(supervisor, run, p.Fork(16))
        told.append([send(supervisor, run, ASK, fork) for fork in range(16)])
        if told[-1][0]:
            supervisor.abort(run)
    assert told[:4] == [[None] * 16] * 4
    for refused in (message for messages in told[4:] for message in messages):
        assert refused.exception == "RuntimeError" and "--aici-max-waiting" in refused.message
    others = [submit(supervisor) for _ in range(131)]
    assert sum(bool(run.live) for run in others) == 128
    assert supervisor.gauges() == {
        "live_sequences": 192,
        "waiting_runs": 4,
        "queued_runs": 3,
        "queued_forks": 0,
    }


@pytest.mark.parametrize("ending", ["answer", "timeout", "abort"])
def test_room_to_wait_comes_back(ending):
    supervisor = supervise(max_waiting=1)
    first, second = submit(supervisor), submit(supervisor)
    assert not send(supervisor, first, ASK) and send(supervisor, second, ASK)
    if ending == "abort":
        supervisor.abort(first)
    else:
        supervisor.answer(first, 0, b"1" if ending == "answer" else None)
    assert not send(supervisor, second, ASK)


def test_a_waiting_run_cannot_fork_its_way_past_the_limit():
    supervisor = supervise(max_waiting=3)
    run = submit(supervisor)
    send(supervisor, run, p.Fork(2))
    send(supervisor, run, ASK)
    send(supervisor, run, p.Fork(4), fork=1)
    assert len(run.live) == 2 and submit(supervisor).live
    supervisor.answer(run, 0, b"1")
    assert len(run.live) == 5


def test_a_fork_waits_for_sandboxes_and_goes_before_new_runs():
    supervisor = supervise(max_sequences=4, max_forks=4)
    first, second, third = (submit(supervisor) for _ in range(3))
    for run in first, second, third:
        assert not isinstance(send(supervisor, run, p.Fork(4)), p.Refused)
    late = submit(supervisor)
    assert [len(run.live) for run in (first, second, third, late)] == [4, 1, 1, 0]
    assert supervisor.gauges()["queued_forks"] == 2
    supervisor.abort(first)
    supervisor.admit()
    assert [len(run.live) for run in (second, third, late)] == [4, 4, 0]
    supervisor.abort(second)
    supervisor.abort(third)
    supervisor.admit()
    assert late.live and supervisor.gauges()["queued_forks"] == 0


def test_a_patient_run_is_never_turned_away():
    supervisor = supervise(max_sequences=1)
    for _ in range(9):
        supervisor.submit(
            Run(supervisor.context, RunSpec(PROGRAM, patient=True), [1], p.RequestInfo(9))
        )
    with pytest.raises(Refusal):
        submit(supervisor)


@pytest.mark.parametrize("seed", range(60))
def test_every_admitted_run_ends_within_the_ceiling(seed):
    """Forks fork, ask and end at random. Half of the time, no client answers until the end."""
    rng = random.Random(seed)
    most = rng.choice([2, 4, 16])
    supervisor = supervise(
        max_sequences=rng.choice([1, 3, 8, 40]), max_forks=most, max_waiting=rng.choice([0, 2, 9])
    )
    admission, config = supervisor.context.admission, supervisor.context.config
    runs, to_submit, answers = [], 80, seed % 2
    while to_submit or not all(run.done for run in runs):
        live = [(run, s) for run in runs for s in run.live.values()]
        asks = [(run, i) for run in runs for i, s in run._asks.items() if s.call is ASK]
        waiting = {run for run, _ in asks}
        assert admission.live == len(live) <= admission.ceiling
        assert admission.waiting == sum(len(run.live) for run in waiting) <= config.max_waiting
        ready = [(run, s) for run, s in live if s.call is None]
        if to_submit and len(supervisor.queue) < config.max_sequences and rng.random() < 0.9:
            runs.append(submit(supervisor))
            to_submit -= 1
        elif asks and answers and (not ready or rng.random() < 0.2):
            supervisor.answer(*rng.choice(asks), b"1")
            supervisor.admit()
        elif ready:
            run, sequence = rng.choice(ready)
            room = most - len(run.live) if len(run.sequences) < 2 * most else 0
            forks = [p.Fork(rng.randint(1, room) + 1)] * 3 if room else []
            send(supervisor, run, rng.choice([p.Exit(), p.Exit(), ASK, *forks]), sequence.id)
        elif not to_submit or supervisor.queue:
            assert all(run.done or run in waiting for run in runs), "a run is stuck"
            answers = True
    assert not any(run.error for run in runs) and not any(supervisor.gauges().values())
    supervisor.close()

"""Directed cases on the scripted engine. They count steps and tokens, on a virtual clock."""

from unittest import mock

import pytest
from vllm.v1.core.sched.interface import PauseState

from tests.engine.scripted.engine import Engine, Mode
from tests.engine.scripted.guests import Branch, Grammar, Script, logprob, mask_of
from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.pins import Pins

SAMPLE = p.Sample(mask_of(range(8)))
ASK = p.Ask(b"0")
PROMPT = [1, 2, 3, 4, 5]


def reasons(client):
    return [fork.finish_reason for fork in client.result.forks]


def test_a_pin_that_is_one_position_too_long_is_caught(start, monkeypatch):
    take = Pins.take

    def take_one_more(*args):
        pin = take(*args)
        pin.num_tokens += 1
        return pin

    monkeypatch.setattr(Pins, "take", take_one_more)
    engine = start()
    last = p.Sample(edit_likely=True)
    # A greedy segment cannot go on to sample, so it gets a successor.
    engine.run(Script([last, p.Splice(0, [7, 7]), p.Sample(sampling=p.Sampling(1.0))]), PROMPT)
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.finish()


def test_edits_and_forks_compute_no_position_twice(start):
    engine = start()
    last = p.Sample(edit_likely=True)
    run = engine.run(Script([last, p.Splice(0, [7, 7]), Branch(3), last]), PROMPT)
    engine.finish()
    # The prompt, the sample and the splice; then each fork's last position, for its logits.
    assert run.result.usage.computed_tokens == 5 + 1 + 2 + 3


@pytest.mark.parametrize(("step_s", "repeats"), [(0.01, 0), (0.1, 7)])
def test_forks_share_a_sampled_token_unless_that_would_cost_a_slow_pass(start, step_s, repeats):
    engine = start(step_s=step_s)
    engine.plain([9], 20)  # from which the engine learns how long a step takes
    engine.settle()
    last = p.Sample(edit_likely=True)
    run = engine.run(Script([last, Branch(8), p.Splice(0, [7]), last]), PROMPT)
    engine.finish()
    assert run.result.usage.computed_tokens == 5 + 1 + 8 + repeats


def test_an_edit_does_not_walk_the_blocks_of_its_context(start, monkeypatch):
    engine = start(max_model_len=600, token_budget=600)
    last = p.Sample(edit_likely=True)
    run = engine.run(Script([*[last, p.Splice(2, [7, 8, 9])] * 10, ASK]), [1] * 500)
    pool, walked = engine.scheduler.kv_cache_manager.block_pool, []
    for name in "touch", "free_blocks":
        original = getattr(type(pool), name)

        def counting(self, blocks, original=original):
            walked.extend(blocks := list(blocks))
            original(self, blocks)

        monkeypatch.setattr(type(pool), name, counting)
    engine.turn_until(lambda: run.asks)
    # Each edit copies one block, and lets go of both ends of the copy.
    assert 0 < len(walked) <= 2 * 10
    engine.finish()


def test_a_controller_gets_its_token_once_the_next_pass_has_begun(start):
    engine = start()
    engine.plain([9], 20)
    engine.settle()
    before, passes_begun = engine.model_executor.passes, []
    engine.run(Script([SAMPLE] * 4 + [p.Sample(edit_likely=True)]), PROMPT)
    engine.turn()
    (guest,) = engine.pool.live
    send = guest.send
    guest.send = lambda reply: (passes_begun.append(engine.model_executor.passes), send(reply))
    engine.finish()
    # No pass runs ahead of the last token, which the controller has announced.
    assert [count - before for count in passes_begun] == [2, 3, 4, 5, 5]


def test_the_end_of_a_run_does_not_wait_for_the_next_step(start):
    ends = []
    for own_process in True, False:
        engine = start(own_process=own_process)
        engine.plain([9], 30)
        engine.turn_until(lambda: engine.model_executor.passes > 10)  # noqa: B023
        run = engine.run(Script([SAMPLE, p.Sample(edit_likely=True)]), PROMPT)
        engine.finish()
        ends.append(run.ended_at)
    assert ends[1] - ends[0] > 0.9 * engine.mode.step_s


def test_forks_get_longer_to_answer_when_nobody_else_waits():
    steps = []
    for neighbour in False, True:
        engine = Engine(Mode(step_s=0.2))
        if neighbour:
            engine.plain([9], 10)
        run = engine.run(Script([SAMPLE, Branch(2), SAMPLE], delays=(0, 0, 0, 0.06)), PROMPT)
        engine.finish()
        engine.close()
        steps.append(run.result.usage.steps)
    assert steps == [2, 3]


@pytest.mark.parametrize(
    ("gap_s", "neighbour", "most_s", "passes"),
    [(0.04, False, 0.33, 1), (0.04, True, 0.03, 3), (0.09, False, 0.4, 2), (0.15, False, 0.1, 4)],
    ids=["burst", "beside a plain request", "longer than a step", "slow"],
)
def test_a_slow_step_waits_for_a_burst_of_starts(gap_s, neighbour, most_s, passes):
    engine = Engine(Mode(step_s=0.4, max_num_seqs=16))
    plain = engine.plain([9], 12)
    engine.turn_until(lambda: len(plain.tokens) == (6 if neighbour else 12))
    before, last = engine.model_executor.passes, p.Sample(edit_likely=True)
    runs = [engine.run(Script([last], delays=(gap_s * i, 0)), PROMPT) for i in range(8)]
    engine.turn()
    assert engine.pool.waited_s < most_s + 0.001
    engine.turn_until(lambda: all(run.done for run in runs))
    assert engine.model_executor.passes - before == passes
    engine.close()


def test_one_api_process_gets_every_busy_gauge_and_the_idle_one_after_it(start):
    engine = start(client_index=1)
    engine.run(Script([SAMPLE] * 3), PROMPT)
    engine.finish()
    assert {index for index, stats in engine.stats if stats.num_running_reqs} == {0}
    last = [stats for index, stats in engine.stats if index == 0][-1]
    assert (last.num_running_reqs, last.kv_cache_usage) == (0, 0)


def test_a_batch_of_foreseen_edits_skips_no_step(start):
    engine = start()
    fields = [p.Sample(edit_likely=True), p.Splice(0, [7, 7])] * 8
    plain = engine.plain([9], 40)
    runs = [engine.run(Script(fields), PROMPT) for _ in range(2)]
    engine.turn_until(lambda: all(run.done for run in runs))
    assert len(plain.tokens) <= 8 + 2  # it takes part in every step
    engine.finish()


def test_a_foreseen_edit_among_plain_requests_skips_at_most_one_step(start):
    engine = start()
    plain = [engine.plain([9], 39) for _ in range(4)]
    run = engine.run(Script([p.Sample(edit_likely=True), p.Splice(0, [7, 7])] * 8), PROMPT)
    engine.turn_until(lambda: run.done)
    assert len(plain[0].tokens) <= 8 * (1 + engine.async_scheduling) + 2
    engine.finish()


def test_the_device_never_idles_for_the_edits_of_a_few(start):
    engine = start(max_model_len=900, spare_blocks=900)
    if not engine.async_scheduling:
        pytest.skip("the device idles between any two steps")
    plain = [engine.plain([9], 800) for _ in range(4)]
    fields = [p.Sample(edit_likely=True), p.Splice(1, [7])] * 800
    engine.run(Script(fields, delays=(0.002,)), PROMPT)
    idled_s, schedule = [], engine.scheduler.schedule

    def timed(*args):
        is_idle, before = not engine.batch_queue, engine.clock.now
        output = schedule(*args)
        idled_s.append(is_idle * (engine.clock.now - before))
        return output

    engine.scheduler.schedule = timed
    engine.turn_until(lambda: plain[0].done)
    assert sum(idled_s) / engine.clock.now < 0.002


def test_drafts_go_on_under_a_mask_that_lasts(start):
    engine = start(drafts=3)
    run = engine.run(Script(([p.Sample()] * 15 + [SAMPLE]) * 2), PROMPT)
    engine.finish()  # the guest has checked each token
    assert run.result.usage.steps < 28


def test_each_draft_gets_its_own_mask(start):
    engine = start(drafts=3, max_model_len=200)
    run = engine.run(Script([Grammar(150)]), PROMPT)
    engine.finish()  # the guest has checked each token
    assert run.result.usage.steps < 90
    assert next(engine.aici.sequences.factory._ids) == 1, "a draw had the wrong mask"


def test_a_late_controller_is_told_of_drafts_too(start):
    engine = start(drafts=3, max_model_len=400)
    engine.plain([9], 390)
    run = engine.run(Script([Grammar(150)], delays=(0.04,)), PROMPT)
    engine.finish()
    assert run.result.usage.steps < 100
    assert next(engine.aici.sequences.factory._ids) <= 6


def test_beams_that_do_not_fit_together_do_not_preempt_each_other_in_turn(start):
    scheduling = ("scheduler_reserve_full_isl", False), ("long_prefill_token_threshold", 3)
    cache = {"spare_blocks": 0, "max_model_len": 16, "caching": False}
    engine = start(policy="priority", max_num_seqs=2, scheduling=scheduling, **cache)
    run = engine.run(Script([p.Beams(3, 4)]), [1] * 9)
    engine.finish()
    assert not run.result.forks[0].error


def test_an_edit_does_not_wait_out_a_long_prefill(start):
    engine = start(max_model_len=400, token_budget=8)
    run = engine.run(Script([SAMPLE, SAMPLE, p.Splice(1, [7, 7]), SAMPLE]), PROMPT)
    engine.turn()
    plain = engine.plain([9] * 390, 1)
    engine.turn_until(lambda: run.done)
    assert engine.model_executor.passes <= 7
    assert not plain.tokens
    engine.finish()


def test_a_slow_controller_seldom_holds_up_the_batch(start):
    engine = start(max_model_len=400)
    engine.run(Script([SAMPLE] * 300, delays=(0.05,)), PROMPT)
    plain = engine.plain([9], 300)
    engine.turn_until(lambda: plain.done)
    # Waiting at each of the 60 answers would take 60 timeouts.
    assert engine.pool.waited_s <= 5 * engine.aici.context.config.step_timeout_ms / 1000
    assert len(engine.pool.live[0].tokens) > 30


@pytest.mark.parametrize("sibling", [p.Idle(), p.WaitForks([0]), p.Gather(b"0")])
def test_a_run_that_waits_for_its_client_is_idle(start, sibling):
    engine = start()
    run = engine.run(Script([SAMPLE, Branch(2, skip=2), ASK, p.Exit(), SAMPLE, sibling]), PROMPT)
    engine.settle()
    assert len(run.asks) == 1 and not engine.scheduler.running
    engine.finish()
    assert reasons(run) == ["aici-stop"] * 2


@pytest.mark.parametrize(
    ("later_s", "plain", "together"), [(0.007, False, 2), (0.1, False, 1), (0.011, True, 1)]
)
def test_a_run_alone_waits_a_pass_for_its_last_fork(start, later_s, plain, together):
    engine = start()
    if plain:
        engine.plain([2, 3], 25)
    steps = [SAMPLE, Branch(2), p.Splice(0, [5]), p.Sample(lease=p.Lease(3))]
    run = engine.run(Script(steps, (0, 0, 0.036, 0.036 + later_s)), PROMPT)
    states = engine.aici.sequences.by_sequence.values()

    def begun():
        return sum(state.current and state.sequence.leased for state in states)

    engine.turn_until(begun)
    assert begun() == together
    engine.finish()
    assert reasons(run) == ["aici-stop"] * 2


def test_an_idle_fork_gives_way_to_the_fork_that_it_waits_for(start):
    engine = start(spare_blocks=0)
    fill = [p.Splice(5, [3] * 30), p.WaitVars(["x"]), SAMPLE, p.Exit()]
    idle = [SAMPLE] * 20 + [p.WriteVar("x", b""), *[p.Idle()] * 3]
    run = engine.run(Script([Branch(2, skip=4), *fill, *idle]), PROMPT)
    engine.finish()
    assert reasons(run) == ["aici-stop"] * 2


def test_more_forks_than_slots_all_finish(start):
    engine = start(max_num_seqs=2, spare_blocks=0)
    run = engine.run(Script([Branch(8), SAMPLE, p.Gather(b"0"), SAMPLE]), PROMPT)
    engine.finish()
    assert reasons(run) == ["aici-stop"] * 8


def test_an_ask_that_expires_during_a_pause_is_refused_afterwards(start):
    engine = start()
    run = engine.run(Script([ASK, SAMPLE]), PROMPT)
    other = engine.run(Script([ASK]), PROMPT)
    engine.settle()
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    engine.expire_asks()
    # This makes the paused engine take a step, and leaves an expiry that belongs to no run.
    engine.abort_requests([other.id])
    other.aborted = True
    engine.settle()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.settle()
    assert reasons(run) == ["aici-stop"]
    engine.finish()


def test_a_drain_finishes_started_runs_and_starts_no_other(start):
    engine = start(max_num_seqs=1)
    script = Script([SAMPLE, p.Splice(1, [7]), Branch(3), SAMPLE], delays=(0.02,))
    started = [engine.run(script, PROMPT) for _ in range(2)]
    engine.turn()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    late, plain = engine.run(script, PROMPT), engine.plain(PROMPT, 2)
    engine.settle()
    assert [reasons(run) for run in started] == [["aici-stop"] * 3] * 2
    assert (late.id, 0) not in engine.pool.guests and not plain.tokens
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.finish()


def test_a_queue_as_long_again_as_max_sequences_gives_429(start):
    engine = start(max_sequences=3)
    *accepted, refused = [engine.run(Script([SAMPLE]), PROMPT) for _ in range(7)]
    engine.finish()
    assert [reasons(run) for run in accepted] == [["aici-stop"]] * 6
    assert refused.last.error.code == "aici-429"
    assert "--aici-max-sequences" in refused.last.error.message


def test_forks_that_wait_for_sandboxes_all_get_them(start):
    engine = start(max_sequences=8)
    script = Script([SAMPLE, Branch(4), SAMPLE, p.Gather(b"0"), Branch(2), SAMPLE])
    runs = [engine.run(script, PROMPT) for _ in range(16)]
    engine.turn_until(lambda: engine.aici.supervisor.gauges()["queued_forks"])
    engine.finish()
    assert [reasons(run) for run in runs] == [["aici-stop"] * 8] * 16


def test_an_idle_engine_has_reported_who_waits(start):
    engine = start(max_sequences=20)
    for _ in range(5):
        engine.run(Script([SAMPLE, Branch(2), ASK]), PROMPT)
    engine.settle()
    assert (engine.gauges["live_sequences"], engine.gauges["waiting_runs"]) == (10, 5)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    for _ in range(3):
        engine.run(Script([SAMPLE]), PROMPT)
    engine.settle()
    assert engine.gauges["queued_runs"] == 3
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.finish()


def test_only_carriers_reach_finished_requests(start):
    engine = start()
    ended, aborted = engine.run(Script([SAMPLE]), PROMPT), engine.run(Script([ASK]), PROMPT)
    engine.settle()
    assert engine.finished_ids == {ended.id}
    engine.abort_requests([aborted.id])
    engine.settle()
    assert engine.finished_ids == {ended.id, aborted.id}


@pytest.mark.parametrize(("count", "reason"), [(34, "aici-stop"), (35, "length"), (36, "length")])
def test_a_splice_that_leaves_no_room_ends_with_length(start, count, reason):
    engine = start(max_model_len=40)
    run = engine.run(Script([p.Splice(0, [7] * count), SAMPLE]), PROMPT)
    engine.finish()
    (fork,) = run.result.forks
    assert (fork.finish_reason, len(fork.token_ids), fork.error) == (reason, 40, "")


def test_a_preempted_prefill_leaves_no_uncomputed_block_in_the_cache(start):
    engine = start(policy="priority", token_budget=16, block_size=2, spare_blocks=0)
    engine.scheduler.scheduler_config.long_prefill_token_threshold = 12
    request = engine.scheduler.requests[engine.plain([9] * 38, 1, priority=1).id]
    engine.turn()
    # Its second step finds no block, just after the prefill has been given the last ones.
    engine.plain([8, 8], 3)
    engine.finish()
    assert request.num_preemptions


def test_the_cap_on_prefills_leaves_room_for_padded_drafts(start):
    engine = start(drafts=2, token_budget=4, max_model_len=100)
    run = engine.run(Script([p.Sample(edit_likely=True), ASK, SAMPLE]), PROMPT)
    engine.settle()
    engine.plain([9] * 90, 1)
    engine.turn()
    # A prefill that sits out a step, as a held segment's does.
    engine.scheduler.running[0].next_decode_eligible_step = engine.scheduler.current_step + 5
    engine.answer(run)
    engine.finish()
    assert reasons(run) == ["aici-stop"]


def test_an_idle_fork_keeps_pace_with_one_that_only_scores(start):
    engine = start()
    polls = [p.TopLogprobs(1)] * 3
    run = engine.run(Script([Branch(2, skip=4), *polls, p.CancelOthers(), p.Idle()]), PROMPT)
    engine.finish()
    assert reasons(run) == ["aici-stop"] * 2


@pytest.mark.parametrize(("delay_s", "late"), [(0.004, False), (0.06, True)])
def test_only_a_missed_step_timeout_is_late(start, delay_s, late):
    engine = start(max_model_len=200)
    engine.plain([9], 190)
    field = [SAMPLE, SAMPLE, p.Sample(edit_likely=True), p.Splice(0, [7])]
    engine.run(Script(field * 8, delays=(delay_s,)), PROMPT)
    with mock.patch.object(engine.aici.host, "count_late") as count_late:
        engine.finish()
    # 4 ms misses the wait for an edit, which is a quarter of a step.
    assert count_late.called == late


@pytest.mark.parametrize("caching", [False, True])
def test_a_reply_waits_for_the_logprobs_of_its_forced_tokens(start, caching):
    engine = start(caching=caching)
    first = p.Sample(mask_of(range(1, 8)), sampling=p.Sampling(track=True), hold=len(PROMPT) + 2)
    steps = [
        p.Splice(0, [7, 7]),
        first,
        p.Splice(1, [9]),
        p.Sample(first.mask),
        p.Splice(0, [8, 9]),
    ]
    run, gone = (engine.run(Script(steps), PROMPT, reply=True, logprobs=0) for _ in range(2))
    engine.turn_until(lambda: len(engine.aici._forced._jobs) == 2)
    gone.aborted = True
    engine.abort_requests([gone.id])
    engine.finish()
    assert (run.tokens[:3], run.tokens[4:]) == ([7, 7, 9], [8, 9])
    assert run.logprobs == [logprob(PROMPT + run.tokens[:i], t) for i, t in enumerate(run.tokens)]

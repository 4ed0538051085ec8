"""The rules of the run's state machine."""

import math
from array import array

import pytest

from tests.fast.core.rig import CONTEXT, UNUSED, Rig, force, only
from vllm_aici import protocol as p
from vllm_aici.core.sequence import Draw
from vllm_aici.logits.readouts import decode

A, B, C = b"abc"


def biased(ids, values):
    bias = p.Bias(array("I", ids).tobytes(), array("f", values).tobytes())
    return p.Sample(sampling=p.Sampling(bias=bias))


def test_a_draw_made_ahead_counts_if_its_mask_was_the_right_guess():
    rig = Rig()
    rig.send(p.Sample(only(b"ab")))
    assert rig.draw(b"ab", only(b"ab")) == {0: p.Sampled(0, [A], A)}
    assert rig.send(p.Sample(only(b"ab"))) == {0: p.Sampled(0, [B], B)}


@pytest.mark.parametrize(
    "messages",
    [
        [p.Sample(only(b"bc"))],
        [p.Sample(only(b"ab"), sampling=p.Sampling(temperature=1))],
        [force(b"x"), p.Sample(only(b"ab"))],
    ],
    ids=["mask", "sampling", "splice"],
)
def test_a_change_discards_the_draws_made_ahead(messages):
    rig = Rig()
    rig.send(p.Sample(only(b"ab")))
    rig.draw(b"ab", only(b"ab"))
    edits = rig.forks[0].edits
    assert rig.send(*messages) == {}
    assert rig.forks[0].edits > edits and not rig.forks[0].ahead


@pytest.mark.parametrize(
    ("lease", "max_tokens", "expected"),
    [(p.Lease(3), 9, b"abc"), (p.Lease(3, only(b"b")), 9, b"ab"), (p.Lease(3), 1, b"a")],
)
def test_a_lease_ends_at_its_count_its_token_or_the_limit(lease, max_tokens, expected):
    rig = Rig(max_tokens=max_tokens)
    rig.send(p.Sample(lease=lease))
    assert rig.draw(b"abcd")[0].tokens == list(expected)


@pytest.mark.parametrize(
    ("token", "backtrack", "tokens", "text"),
    [(A, 0, b"a1", "xa1"), (B, 0, b"2", "x2"), (C, 1, b"3", "3")],
)
def test_the_first_matching_splice_applies(token, backtrack, tokens, text):
    rig = Rig()
    splices = [force(b"1", when_sampled=[A]), force(b"2", 1, when_sampled=[A, B]), force(b"3", 2)]
    rig.send(force(b"x"), p.Sample(splices=splices))
    assert rig.draw([token]) == {0: p.Sampled(backtrack, list(tokens), token)}
    assert rig.result.forks[0].text == text


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([force(b"", 2)], "cannot backtrack 2 of 1"),
        ([force([UNUSED])], "259 is not in the model's vocabulary"),
        ([p.Score([[1 << 30]])], "is not in the model's vocabulary"),
        ([p.SetPrompt([260])], "260 is not in the model's vocabulary"),
        ([p.SetPrompt([A] * CONTEXT)], "fills the model's context"),
        ([force(b"a"), p.SetPrompt([A])], "before the first step"),
        ([p.Sample(b"\xff")], "a mask has 36 bytes"),
        ([p.Sample(lease=p.Lease(2, b"\xff"))], "a mask has 36 bytes"),
        ([p.Sample(only([UNUSED]))], "allows no token"),
        ([p.Sample(splices=[force(b"a")], lease=p.Lease(2))], "a lease cannot have splices"),
        ([biased([A], [math.nan])], "a number or -inf"),
        ([biased([A, B], [math.inf, -math.inf])], "a number or -inf"),
        ([biased([260], [1])], "not in the model's vocabulary"),
        ([biased([A], [])], "malformed"),
        ([p.SetResult(b"{")], "invalid JSON"),
        ([p.Gather(b"[" * 100_000)], "invalid JSON"),
        ([p.Sample(), p.Sample()], "while it waited"),
    ],
)
def test_a_bad_message_fails_its_fork(messages, error):
    rig = Rig()
    rig.send(*messages)
    assert rig.reasons == ["fail"] and error in rig.run.error
    assert rig.run.context.num_sequences == 0


def test_a_failure_leaves_the_other_forks_running():
    rig = Rig()
    rig.send(p.Fork(2), force(b"", 9))
    rig.send(force(b"ok"), p.Exit(), fork=1)
    assert rig.reasons == ["fail", "aici-stop"] and rig.run.done


def test_a_token_from_a_bad_row_is_never_accepted():
    rig = Rig()
    rig.send(biased([B, A], [1, -math.inf]))
    sequence = rig.forks[0]
    readout = decode(sequence.sampling, A, [-math.inf], 260)
    rig.run.on_draws(sequence, [Draw(A, sequence.mask, sequence.sampling, readout)])
    assert "allow no token" in rig.run.error and rig.result.forks[0].text == ""


def test_the_padding_of_an_empty_sequence_stays_hidden():
    rig = Rig(prompt=b"")
    rig.send(p.Sample())
    rig.draw(b"a")
    assert rig.forks[0].context.tolist() == list(b" a")
    assert rig.result.forks[0].token_ids == [A]


def test_a_new_prompt_keeps_the_logs_and_drops_the_padding():
    rig = Rig(prompt=b"")
    assert isinstance(rig.send(p.Log("early"), p.Score([[A] * CONTEXT]))[0], p.Refused)
    rig.send(p.SetPrompt([A, B]))
    assert rig.forks[0].tokens(0, 9) == [A, B]
    assert rig.result.forks[0].logs == "early"


def test_a_write_to_a_stale_version_returns_the_current_one():
    rig = Rig()
    assert rig.send(p.WriteVar("x", b"1", when_version_is=0)) == {0: p.Written(1)}
    assert rig.send(p.WriteVar("x", b"2", when_version_is=0)) == {0: p.Variable(b"1", 1)}
    assert rig.send(p.WriteVar("x", b"3", "Append"), p.ReadVar("x")) == {0: p.Variable(b"13", 2)}


def test_waits_end_when_their_condition_holds():
    rig = Rig()
    rig.send(p.Fork(3), p.WaitVars(["x", "y"]))
    rig.send(p.WaitForks([2]), fork=1)
    assert set(rig.send(p.WriteVar("x", b""), fork=2)) == {2}
    assert rig.send(p.WriteVar("y", b""), fork=2)[0] == p.Resumed()
    assert rig.send(p.Exit(), fork=2) == {1: p.Resumed()}


def test_gather_does_not_wait_for_a_fork_that_ends():
    rig = Rig()
    rig.send(p.Fork(3), p.Gather(b"0"))
    assert rig.send(p.Gather(b"1"), fork=1) == {}
    assert rig.send(p.Exit(), fork=2) == dict.fromkeys([0, 1], p.Gathered({0: b"0", 1: b"1"}))


@pytest.mark.parametrize("wait", [p.WaitVars(["x"]), p.WaitForks([0]), p.Gather(b"0")])
def test_forks_that_all_wait_end_in_deadlock(wait):
    rig = Rig()
    rig.send(p.Fork(2), p.WaitForks([1]))
    assert rig.reasons == [None, None]
    rig.send(wait, fork=1)
    assert rig.reasons == ["deadlock"] * 2


def test_waiting_for_a_fork_that_asks_is_no_deadlock():
    rig = Rig()
    rig.send(p.Fork(2), p.WaitForks([1]))
    rig.send(p.Ask(b"1"), fork=1)
    assert rig.run.on_answer(0, b"2") and not rig.run.on_answer(0, b"3")
    assert rig.told() == {1: p.Answered(b"2")}


def test_an_idle_fork_keeps_the_pace_of_one_that_works():
    rig = Rig()
    assert rig.send(p.Fork(2), p.Idle()) == {}
    assert rig.send(p.Sample(), fork=1) == {}
    assert rig.draw(b"a", fork=1)[0] == p.Resumed()


def test_the_result_is_that_of_the_lowest_fork_that_was_not_cancelled():
    rig = Rig()
    rig.send(p.Fork(3))
    for fork in 2, 1, 0:
        rig.send(p.SetResult(b"%d" % fork), p.Exit(cancelled=fork == 0), fork=fork)
    assert rig.result.result == 1


def seeds_by_path(order):
    """Both branches of a fork, in the given order, fork again."""
    rig = Rig(seed=7)
    rig.send(p.Fork(2))
    seeds = {}
    for fork in order:
        rig.send(p.Fork(2), fork=fork)
        seeds[fork, 0], seeds[fork, 1] = rig.forks[fork].seed, rig.forks[-1].seed
    return seeds


def test_seeds_differ_by_branch_and_not_by_timing():
    assert seeds_by_path([0, 1]) == seeds_by_path([1, 0])
    assert len({7, *seeds_by_path([0, 1]).values()}) == 5


def seeds_after_retries(draws):
    rig, seeds = Rig(seed=7), [7]
    for _ in range(3):
        rig.send(p.Sample())
        rig.draw(draws)
        rig.send(force(b"", 1))
        seeds.append(rig.forks[0].seed)
    return seeds


def test_each_backtrack_changes_the_seed_however_far_the_engine_ran_ahead():
    assert seeds_after_retries(b"a") == seeds_after_retries(b"abc")
    assert len(set(seeds_after_retries(b"a"))) == 4


def test_a_run_without_a_seed_never_gets_one():
    rig = Rig()
    rig.send(p.Fork(2), force(b"", 1))
    assert [fork.seed for fork in rig.forks] == [None, None]

"""Controllers' drafts on vLLM's real scheduler. The guests check every token against an oracle."""

import pytest

from tests.engine.scripted.engine import EOS
from tests.engine.scripted.guests import Foretell, Grammar, Script, mask_of
from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.timing import PassCost
from vllm_aici.backends.vllm.worker.messages import drafts_of
from vllm_aici.core.drafts.price import Price

LENGTH = 48
NO_GUESSING = {"options": (("no_guessing", True),)}
ROOMY = {"max_model_len": 64, "max_num_seqs": 40, "token_budget": 256, "spare_blocks": 800}
LEASE = p.Sample(mask_of(range(EOS)), lease=p.Lease(LENGTH))


def passes(engine, *steps):
    client = engine.run(Script(list(steps)), [1, 2, 3])
    engine.finish()
    assert client.result.forks[0].finish_reason == "aici-stop"
    return engine.model_executor.passes, client.result.usage


@pytest.mark.parametrize("step", [LEASE, Grammar(LENGTH)], ids=["lease", "grammar"])
def test_a_right_draft_saves_passes(start, step):
    count, usage = passes(start(**ROOMY), Foretell(), step)
    assert count < LENGTH / 3
    assert usage.drafted >= usage.accepted > LENGTH / 2


def test_the_pass_of_a_draft_begins_before_its_masks_are_in(start):
    engine, early = start(**ROOMY), []
    execute = engine.model_executor.execute_model

    def noting(output, non_block):
        if drafts_of(output):
            early.append(bool(engine.pool.live[0].outbox))
        return execute(output, non_block)

    engine.model_executor.execute_model = noting
    client = engine.run(Script([Foretell(), Grammar(LENGTH)], (0.003,)), [1, 2, 3])
    engine.finish()
    assert early.count(True) > len(early) / 2
    assert client.result.usage.accepted > LENGTH / 2


def test_a_draft_finds_its_place_after_each_mistake(start):
    count, usage = passes(start(**ROOMY), Foretell(16), LEASE)
    assert count < LENGTH / 2
    assert usage.drafted > usage.accepted


def test_guesses_that_miss_soon_stop(start):
    _, usage = passes(start(**ROOMY), Foretell(1), LEASE)
    assert 0 < usage.drafted < LENGTH  # of the sixteen for each token that it could try
    assert usage.computed_tokens <= 3 + LENGTH + usage.drafted


def test_a_full_batch_drafts_less(start):
    usages = []
    for neighbours in 0, 39:
        engine = start(**ROOMY)
        for index in range(neighbours):
            engine.plain([2, index % 30], 60)
        usages.append(passes(engine, Foretell(12), LEASE)[1])
    alone, crowded = usages
    assert alone.drafted > crowded.drafted and alone.steps < crowded.steps


@pytest.mark.parametrize(
    "mode",
    [NO_GUESSING, {"layers": ("full", "recurrent")}, {"stages": 2}],
    ids=["switched off", "recurrent", "pipeline"],
)
def test_some_servers_make_no_draft(start, mode):
    _, usage = passes(start(**ROOMY, **mode), Foretell(), LEASE)
    assert usage.drafted == 0


def test_with_no_guessing_nothing_is_computed_in_vain(start):
    masks = [p.Sample(mask_of(range(n, n + 8)), then=[5]) for n in range(6)]
    steps = [step for sample in masks for step in (sample, p.Splice(0, [1, 2]))]
    needed = 3 + 3 * len(masks) - 3
    assert passes(start(**NO_GUESSING), *steps)[1].computed_tokens == needed
    assert passes(start(), *steps)[1].computed_tokens > needed


def test_no_draft_is_made_where_a_pass_costs_little_beside_its_positions():
    assert Price.of(batch=100, pass_cost=250, least_gain=0).least_chance < 0.5
    assert Price.of(batch=100, pass_cost=10, least_gain=0).least_chance > 1


@pytest.mark.parametrize(("empty_s", "position_s"), [(0.01, 1e-4), (0.02, 2e-3)])
def test_the_cost_of_a_pass_is_learned_from_the_steps(empty_s, position_s):
    cost = PassCost()
    for positions in [1, 1, 9, 1, 60, 1, 2] * 3:
        cost.add(positions, empty_s + positions * position_s)
    assert cost.positions == pytest.approx(empty_s / position_s)

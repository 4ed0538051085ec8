"""A crowd of drafting sequences beside others, on the real scheduler and a virtual clock."""

import pytest

from tests.engine.scheduler.test_drafts import LEASE, LENGTH, ROOMY
from tests.engine.scripted.guests import Foretell, Grammar, Script
from vllm_aici.backends.vllm.engine.turns import STEPS_ON_CREDIT
from vllm_aici.protocol import MAX_DRAFTS

CROWD = 20


@pytest.fixture
def engine(start):
    if (engine := start(**ROOMY)).mode.in_flight == 1:
        pytest.skip("under the synchronous scheduler no sequence runs ahead")
    return engine


def crowd(engine, *steps, delay_s=0.0):
    script = Script(list(steps), (delay_s,))
    return [engine.run(script, [1, 2, index]) for index in range(CROWD)]


def positions_until(engine, condition):
    """Of each step."""
    counts, execute = [], engine.model_executor.execute_model

    def counting(output, non_block):
        counts.append(output.total_num_scheduled_tokens)
        return execute(output, non_block)

    engine.model_executor.execute_model = counting
    engine.turn_until(condition)
    return counts[:]


@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "controlled"])
def test_drafts_add_few_positions_to_the_steps_of_a_request_that_has_none(engine, is_plain):
    engine.plain([3, 4], LENGTH) if is_plain else engine.run(Script([LEASE]), [3, 4])
    runs, executor = crowd(engine, Foretell(), LEASE), engine.model_executor
    engine.turn_until(lambda: executor.passes > 3)
    counts = positions_until(engine, lambda: executor.passes > 20)
    engine.finish()
    # The last to get a turn may pass the ration by its draft.
    assert max(counts) <= 1.4 * CROWD + MAX_DRAFTS
    assert all(run.result.usage.accepted > LENGTH / 2 for run in runs)


def test_a_crowd_by_itself_drafts_freely(engine):
    runs = crowd(engine, Foretell(), LEASE)
    engine.turn_until(lambda: all(run.done for run in runs))
    assert engine.model_executor.passes < LENGTH / 2


def test_a_plain_request_does_not_wait_for_the_masks_of_a_crowd(engine):
    plain = engine.plain([3, 4], 20)
    crowd(engine, Foretell(), Grammar(LENGTH), delay_s=0.008)
    engine.turn_until(lambda: len(plain.tokens) > 2)
    waited_s = engine.pool.waited_s
    engine.turn_until(lambda: plain.done)
    assert engine.pool.waited_s - waited_s < 0.001
    engine.finish()


def test_a_sequence_whose_drafts_miss_is_not_left_behind(engine):
    plains = [engine.plain([3], 62), engine.plain([4], 62)]
    length = 30
    runs = crowd(engine, Foretell(1), Grammar(length))
    engine.turn_until(lambda: all(run.done for run in runs))
    assert not plains[0].done
    assert engine.model_executor.passes <= length + STEPS_ON_CREDIT + 8
    engine.finish()

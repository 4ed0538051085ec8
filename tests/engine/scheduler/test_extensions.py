"""Forced text that extends a running segment, on the scripted engine."""

import pytest

from tests.engine.scheduler.test_cases import PROMPT, SAMPLE
from tests.engine.scripted.guests import Script
from vllm_aici import protocol as p


@pytest.mark.parametrize("count", [1, 3])
def test_foreseen_text_skips_no_step_and_never_idles_the_device(start, count):
    engine = start(max_model_len=200)
    plain = [engine.plain([9], 190) for _ in range(4)]
    draw = p.Sample(lease=p.Lease(count) if count > 1 else None, edit_likely=True, then=[7, 7])
    run = engine.run(Script([draw, p.Splice(0, [7, 7])] * 20, delays=(0.002,)), PROMPT)
    engine.turn()
    engine.turn_until(lambda: run.done or (engine.async_scheduling and not engine.batch_queue))
    assert run.done and len(plain[0].tokens) <= 20 * count + 3
    assert next(engine.aici.sequences.factory._ids) == 1
    engine.finish()  # the guest has checked each token


def test_a_splice_that_follows_any_token_is_foreseen(start):
    engine = start()
    plain = engine.plain([9], 39)
    run = engine.run(Script([p.Sample(splices=[p.Splice(0, [7, 7])])] * 8), PROMPT)
    engine.turn_until(lambda: run.done)
    assert len(plain.tokens) <= 8 + 3
    engine.finish()


def test_wrong_foresight_wastes_little(start):
    computed = []
    for then in [], [7] * 20:
        engine = start(max_model_len=200)
        run = engine.run(Script([p.Sample(then=then), p.Splice(0, [8])] * 20), PROMPT)
        engine.finish()
        computed.append(run.result.usage.computed_tokens)
    assert computed[1] <= computed[0] + 2 * (1 + 20)


@pytest.mark.parametrize(
    "draw", [p.Sample(then=[32]), p.Sample(splices=[p.Splice(0, [32])])], ids=["then", "splice"]
)
def test_a_foreseen_token_that_the_model_lacks_fails_its_run(start, draw):
    engine = start()
    run = engine.run(Script([draw, SAMPLE]), PROMPT)
    engine.finish()
    assert "token id 32 is not in" in run.result.forks[0].error
    assert not engine.model_executor.passes


@pytest.mark.parametrize("edit_likely", [False, True])
@pytest.mark.parametrize("pause", [[], [p.ReadVar("x")]], ids=["at once", "after a call"])
def test_forced_text_computes_nothing_twice_without_a_prefix_cache(start, edit_likely, pause):
    engine = start(caching=False)
    field = [p.Sample(edit_likely=edit_likely), p.Splice(0, [7, 7]), *pause]
    delays = (0.03, 0.001) if pause else (0,)
    run = engine.run(Script([*field * 8, p.Sample(edit_likely=True)], delays), PROMPT)
    engine.finish()
    assert run.result.usage.computed_tokens == len(PROMPT) + 8 * 3


@pytest.mark.parametrize("then", [[], [7] * 6], ids=["unforeseen", "foreseen"])
def test_forced_text_leaves_a_later_request_its_token(start, then):
    engine = start(token_budget=16, max_model_len=200)
    field = [p.Sample(edit_likely=True, then=then), p.Splice(0, [7] * 6)]
    runs = [engine.run(Script([SAMPLE] * 4 + field * 20), [token]) for token in range(4)]
    engine.turn()
    plain = engine.plain([9], 190)
    engine.turn_until(lambda: all(run.done for run in runs))
    # Like any prefill, a successor that did not fit in one step comes first in the next.
    assert len(plain.tokens) > 0.8 * engine.model_executor.passes
    engine.finish()

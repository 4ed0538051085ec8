"""Changes of sampling, followers, beams and the budget, on the scripted engine."""

from array import array
from unittest import mock

import pytest

from tests.engine.scheduler.test_cases import PROMPT, reasons
from tests.engine.scripted.engine import Engine, Mode
from tests.engine.scripted.guests import Script, banning, program
from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.decoding import budget
from vllm_aici.backends.vllm.engine.decoding.followers import CANNOT_FIT


def lease(count, **sampling):
    return p.Sample(sampling=p.Sampling(**sampling), lease=p.Lease(count), edit_likely=True)


def test_a_new_bias_temperature_or_program_starts_no_segment(start):
    engine = start()
    samplings = [p.Sampling(1.0), p.Sampling(2.0, bias=banning(3)), p.Sampling(0.0, track=True)]
    samplings += [p.Sampling(1.0, programs=(program(state=True),))] * 2
    with mock.patch.object(
        engine.scheduler, "add_request", wraps=engine.scheduler.add_request
    ) as add:
        client = engine.run(Script([p.Sample(sampling=s) for s in samplings * 2]), PROMPT)
        engine.finish()
    assert reasons(client) == ["aici-stop"] and add.call_count == 2  # with the carrier


def test_a_follower_takes_no_pass_of_its_own(start):
    engine = start(drafts=2)
    client = engine.run(Script([lease(12, programs=(program(True, (1, 2, 3)),))]), PROMPT)
    engine.finish()
    assert reasons(client) == ["aici-stop"] and client.result.usage.steps == 12
    assert len(client.result.forks[0].token_ids) == len(PROMPT) + 12


def test_a_long_follower_catches_up_and_ends_the_reply_where_the_context_does(start):
    engine = start(token_budget=4)
    script = Script([lease(30, programs=(program(follower=(2,) * 25),)), p.Sample()])
    client = engine.run(script, PROMPT)
    engine.finish()
    assert reasons(client) == ["length"]
    assert len(client.result.forks[0].token_ids) == engine.mode.max_model_len - 25


@pytest.mark.parametrize("options", [{}, {"caching": False}, {"spare_blocks": 8}])
def test_followers_take_turns_in_a_small_batch(start, options):
    engine = start(max_num_seqs=3, **options)
    plain = [engine.plain([i], 9) for i in range(3)]
    script = Script([lease(20, programs=(program(follower=(2,)),))])
    clients = [engine.run(script, [i, *PROMPT]) for i in range(4)]
    engine.finish()
    assert [reasons(client) for client in clients] == [["aici-stop"]] * 4
    assert [len(client.tokens) for client in plain] == [9] * 3


def test_a_follower_that_can_never_fit_fails_its_fork(start):
    engine = start(max_num_seqs=1)
    client = engine.run(Script([lease(3, programs=(program(follower=(2,)),))]), PROMPT)
    engine.finish()
    assert client.result.forks[0].error == CANNOT_FIT


def test_a_follower_gets_none_of_the_requests_images(start):
    engine = start()
    client = engine.run(Script([p.Sample()]), PROMPT)
    carrier = engine.aici.carriers[client.id].request
    carrier.mm_features, carrier.block_hashes = ["an image"], [b"a hash of it"]
    factory = engine.aici.sequences._segments.factory
    follower = factory.follower(carrier, array("i", PROMPT), None)
    assert not follower.mm_features and b"a hash of it" not in follower.block_hashes
    assert len(follower.block_hashes) == 1 and carrier.mm_features == ["an image"]


def test_beams_compute_no_position_twice(start):
    engine = start()
    client = engine.run(Script([p.Beams(5, 9)]), PROMPT)
    engine.finish()
    usage = client.result.usage
    assert (usage.steps, usage.computed_tokens) == (9, len(PROMPT) + 5 * 8)


@pytest.mark.parametrize("delay", [0.0, 0.004, 0.015])
def test_a_token_sampled_ahead_is_not_taken_for_a_beam(start, delay):
    engine = start()
    client = engine.run(Script([p.Sample()] * 3 + [p.Beams(2, 3), p.Sample()], (delay,)), PROMPT)
    engine.finish()
    assert reasons(client) == ["aici-stop"]


def test_rows_beyond_the_budget_take_turns(start):
    engine, sizes = start(), []
    sample_tokens = engine.model_executor.sample_tokens

    def counting(step, **options):
        sizes.append(len(step.instructed))
        return sample_tokens(step, **options)

    engine.model_executor.sample_tokens = counting
    half = engine.aici.context.config.logits_memory_bytes // 2
    with mock.patch.object(budget, "row_cost", return_value=(half - 9999, 0)):
        clients = [engine.run(Script([lease(10, track=True)]), PROMPT) for _ in range(6)]
        engine.finish()
    assert [reasons(client) for client in clients] == [["aici-stop"]] * 6 and max(sizes) == 2
    ends = [client.ended_at for client in clients]
    assert max(ends) - min(ends) < 6 * engine.mode.step_s


def test_a_preemption_between_a_pass_and_its_sampling_loses_no_instruction():
    engine = Engine(Mode(in_flight=3))
    steps = [p.Sample(sampling=p.Sampling(bias=banning(2)), lease=p.Lease(6)), *[p.Sample()] * 8]
    run = engine.run(Script(steps), [1, 2])
    engine.turn_until(lambda: engine.deferred_step is not None)
    engine.scheduler.reset_prefix_cache(True)
    engine.finish()  # the guest has checked each token
    assert not run.result.forks[0].error
    engine.close()

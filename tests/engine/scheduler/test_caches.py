"""What an edit costs under attention windows and offloading, on vLLM's real cache managers."""

import pytest

from tests.engine.scripted.engine import Engine, Mode
from tests.engine.scripted.guests import Branch, Script
from vllm_aici import protocol as p

PROMPT = [1, 2, 3] * 7
LABEL = len(PROMPT) + 5
LAYERS = {
    "sliding": ("sliding",),
    "gemma": ("sliding", "sliding", "full"),
    "llama4": ("full", "chunked"),
    "block-sizes": ("full", "sliding-large"),
}


@pytest.fixture(params=[1, 2], ids=["sync", "async"])
def start(request):
    engines = []

    def start(layers, **options):
        mode = Mode(in_flight=request.param, layers=layers, max_model_len=120, **options)
        engines.append(Engine(mode))
        return engines[-1]

    yield start
    for engine in reversed(engines):
        engine.close()


def draw(count, hold=None):
    return p.Sample(lease=p.Lease(count), hold=hold, edit_likely=True)


# Forty tokens after a label, with a splice among them, and then back to it.
FAR_BACK = [draw(5), draw(17, LABEL), p.Splice(0, [7] * 3), draw(20, LABEL), p.Splice(40, [])]


@pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)
def test_splices_forks_and_backtracks_compute_nothing_twice(start, layers):
    engine = start(layers)
    run = engine.run(Script([*FAR_BACK, p.Splice(0, [8, 8]), Branch(3), draw(1)]), PROMPT)
    engine.finish()
    # The last token before the backtrack is never read. Each fork computes a position for logits.
    assert run.result.usage.computed_tokens == LABEL + 39 + 2 + 3


def test_without_a_label_the_window_moves_on(start):
    engine = start(("sliding",))
    pool = engine.scheduler.kv_cache_manager.block_pool
    free = pool.get_num_free_blocks()
    engine.run(Script([draw(90), p.Ask(b"0")]), PROMPT)
    engine.settle()
    assert free - pool.get_num_free_blocks() <= 6
    engine.finish()


def test_a_trail_gives_way_before_anyone_is_preempted(start):
    engine = start(("sliding",), spare_blocks=-18, token_budget=8)
    run = engine.run(Script([*FAR_BACK, draw(1)]), PROMPT)
    plain = engine.plain([2] * 9, 60)
    engine.turn()
    request = engine.scheduler.requests[plain.id]
    engine.finish()
    assert request.num_preemptions == 0
    assert run.result.usage.computed_tokens > LABEL + 39 + 1


@pytest.mark.parametrize(("most", "reason"), [(25, "aici-stop"), (24, "aici-out-of-fuel")])
def test_recomputation_has_a_limit_of_its_own(start, most, reason):
    engine = start(("sliding",), caching=False, options=(("max_recomputed", most),))
    run = engine.run(Script([draw(45), p.Splice(40, []), draw(2)]), PROMPT)
    engine.finish()
    (fork,) = run.result.forks
    assert (fork.finish_reason, "--aici-max-recomputed" in fork.error) == (reason, most == 24)


def test_a_run_goes_on_from_offloaded_blocks(start):
    engine = start(("full",), offloads=True, spare_blocks=0)
    run = engine.run(Script([*FAR_BACK, draw(3), p.Ask(b"0"), Branch(2), draw(3)]), PROMPT)
    engine.settle()
    engine.plain([2] * 100, 20)  # it takes every block of the device
    engine.finish()
    assert engine.model_executor.offloading.loaded_blocks == len(PROMPT) // 4
    assert [fork.finish_reason for fork in run.result.forks] == ["aici-stop"] * 2

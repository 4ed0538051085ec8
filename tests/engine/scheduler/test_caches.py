"""What an edit costs with each kind of layer and with offloading, on vLLM's own cache managers."""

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


EDITS = {
    "backtrack": [*FAR_BACK, draw(1)],
    "backtrack into forced text": [
        *(draw(5), p.Splice(0, [7] * 50), draw(2, LABEL), p.Splice(11, []), draw(1)),
    ],
    "rewind": [draw(60), draw(3, len(PROMPT) + 60), p.Splice(3, []), draw(1)],
    "fork": [draw(30), Branch(6), draw(1)],
    "fork after forced text": [draw(3), p.Splice(0, [7] * 30), Branch(6), draw(1)],
    "beams": [draw(9), p.Beams(3, 20)],
}


@pytest.mark.parametrize("flags", [{}, {"match_unit": 4}, {"drafts": 2}], ids=str)
@pytest.mark.parametrize("edit", EDITS)
def test_with_recurrent_layers_an_edit_costs_at_most_a_block_more(start, edit, flags):
    def computed(layers, **options):
        engine = start(layers, block_size=16, **options)
        run = engine.run(Script(EDITS[edit]), PROMPT)
        engine.finish()
        assert {fork.finish_reason for fork in run.result.forks} == {"aici-stop"}
        return run.result.usage.computed_tokens

    full = computed(("full",), drafts=flags.get("drafts", 0))
    # After drafts no state is exact, so forced text and each step of a search go back a block too.
    count = {"backtrack": 2, "beams": 20}.get(edit, 1) if "drafts" in flags else 1
    assert computed(("full", "recurrent"), **flags) <= full + 16 * count

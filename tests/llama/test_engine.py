"""The engine loop on real llama.cpp. Tiny models keep it quick."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest

from pyaici import testing
from tests import conformance
from tests.engine.serving import main_of
from tests.llama.rig import Rig, reference
from vllm_aici.core.events import Penalties

LIBRARY = Path(__file__).parents[2] / "controllers"
IDS = 3, 600
ROUNDING = 0.03  # the cache holds half-precision values


def prompt(seed, length, ids=IDS):
    return random.Random(seed).choices(range(*ids), k=length)


@pytest.fixture(scope="module")
def rig(models):
    with contextlib.closing(Rig(models["llama"], prefill_chunk=16)) as rig:
        yield rig


def edit_at_random(rig, seeds, edits, ids=IDS):
    jobs = [
        rig.job(
            conformance.SOURCE,
            prompt(s % 3, 5 + 13 * (s % 4), ids),
            conformance.argument(s, ids, edits),
        )
        for s in seeds
    ]
    return [result.result for result in rig.run(*jobs)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"ctx_size": 256, "parallel": 3, "prefill_chunk": 7}),
        ("gemma2", {"ctx_size": 256, "parallel": 8, "prefill_chunk": 32}),
        ("mamba", {"parallel": 4, "prefill_chunk": 16}),
    ],
    ids=["roomy", "full", "sliding-window", "recurrent"],
)
def test_conformance(models, kind, options):
    with contextlib.closing(Rig(models[kind], **options)) as rig:
        results = edit_at_random(rig, range(10), edits=24)
        assert max(map(len, rig.passes)) > 1
    with reference(models[kind]) as logits_of:
        conformance.check(results, logits_of, rig.vocabulary, ROUNDING, exact=False)


@pytest.mark.parametrize("own", ["", "await aici.FixedTokens([300 + branch] * 2)\n"])
def test_an_eight_way_fork_computes_no_position_twice(rig, own):
    body = f"branch = await aici.fork(8)\n{own}await aici.NextToken()"
    (result,) = rig.run(rig.job(main_of(body), prompt(1, 40), salt=f"fork {own}"))
    assert len(result.forks) == 8
    assert result.usage.computed_tokens == 40 + (8 * 2 if own else 0)
    assert sum(len(chunk.tokens) for chunks in rig.passes for chunk in chunks) == 40 + 16 * bool(
        own
    )


def test_a_backtrack_computes_only_what_is_new(rig):
    body = (
        "label = aici.Label()\nawait aici.FixedTokens([301] * 9)\nawait aici.NextToken()\n"
        "await aici.FixedTokens([302] * 3, following=label)\nawait aici.NextToken()"
    )
    (result,) = rig.run(rig.job(main_of(body), prompt(2, 30), salt="backtrack"))
    assert result.usage.computed_tokens == 30 + 9 + 3


def test_a_prompt_is_computed_once_for_each_salt(rig):
    def computed(tail, salt):
        job = rig.job(None, [*prompt(3, 50), tail], max_tokens=1, salt=salt)
        return rig.run(job)[0].usage.computed_tokens

    assert [computed(7, "a"), computed(8, "a"), computed(8, "b")] == [51, 1, 51]


def test_runs_share_passes_and_a_long_prompt_holds_none_up(rig):
    short = [rig.job(None, prompt(s, 2), max_tokens=12, salt="batch") for s in range(10, 14)]
    long = rig.job(None, prompt(14, 300), max_tokens=1, salt="batch")
    results = rig.run(*short, long)
    assert [len(chunks) for chunks in rig.passes[:12]] == [5] * 12
    assert max(sum(len(chunk.tokens) for chunk in chunks) for chunks in rig.passes) <= 16 + 5
    assert [result.usage.steps for result in results[:4]] == [12] * 4


def test_runs_wait_their_turn_in_a_full_cache(models):
    with contextlib.closing(Rig(models["llama"], ctx_size=64)) as rig:
        jobs = [rig.job(None, prompt(s, 30), max_tokens=30) for s in range(4)]
        urgent = rig.job(None, prompt(9, 40), max_tokens=2, priority=-1)
        results = rig.run(*jobs, urgent)
        assert rig.passes[0][0].tokens == urgent.prompt
    with reference(models["llama"]) as logits_of:
        for result in results[:4]:
            tokens = result.forks[0].token_ids
            assert len(tokens) == 60
            for length in range(30, 60):
                row = logits_of(tokens[:length])
                assert row[tokens[length]] > row.max() - ROUNDING


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_scores_and_likeliest_tokens(models, kind):
    context, options = prompt(4, 20), [[5], [], [5, 6, 7], prompt(5, 30), [5, 6, 8], [9, 6]]
    body = f"aici.set_result([await aici.score({options}), await aici.top_logprobs(3)])"
    with contextlib.closing(Rig(models[kind], ctx_size=64, parallel=2, prefill_chunk=8)) as rig:
        scores, likeliest = rig.run(rig.job(main_of(body), context))[0].result
    with reference(models[kind]) as logits_of:

        def logprobs(tokens):
            return (row := logits_of(tokens)) - np.logaddexp.reduce(row)

        expected = [sum(logprobs(context + o[:i])[t] for i, t in enumerate(o)) for o in options]
        assert scores == pytest.approx(expected, abs=5 * ROUNDING)
        assert [pair[0] for pair in likeliest] == np.argsort(-logprobs(context))[:3].tolist()


def test_a_failed_pass_fails_its_runs_and_the_engine_goes_on(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rig.engine.llama, "vocab_size", None)
        with pytest.raises(AssertionError, match="the engine failed"):
            rig.run(rig.job(None, prompt(6, 5), max_tokens=3))
    assert len(rig.run(rig.job(None, prompt(6, 5), max_tokens=3))[0].forks[0].token_ids) == 8


def test_penalties_follow_their_definitions(rig, models):
    context, penalties = prompt(7, 40), Penalties(0.7, 0.4, 1.3, {272: 6.0, 273: 5.0})
    (result,) = rig.run(rig.job(None, context, max_tokens=20, penalties=penalties))
    tokens = result.forks[0].token_ids
    with reference(models["llama"]) as logits_of:
        for length in range(40, 60):
            row, written = logits_of(tokens[:length]), tokens[40:length]
            row[272:274] += 6, 5
            for token in set(tokens[:length]):
                row[token] = min(row[token] / 1.3, row[token] * 1.3)
                row[token] -= 0.7 * (token in written) + 0.4 * written.count(token)
            assert row[tokens[length]] > row.max() - ROUNDING
    assert len(set(tokens[40:])) < 20


@pytest.mark.parametrize(
    ("name", "arg", "parallel"),
    [
        ("beam-search", {"width": 3}, 8),
        ("beam-search", {"width": 3}, 2),
        ("cfg", {"negative_prompt": "No, not at all.", "scale": 2}, 1),
        ("no-repeat-ngram", {"n": 1}, 8),
    ],
)
def test_samplers_equal_the_scripted_model_on_uncached_logits(models, name, arg, parallel):
    path, source = models["llama"], (LIBRARY / f"{name.replace('-', '_')}.py").read_text()
    with contextlib.closing(Rig(path, parallel=parallel)) as rig:
        tokens = rig.vocabulary.tokenize_prompt("Yes")
        (result,) = rig.run(rig.job(source, tokens, arg, max_tokens=8))
    with reference(path) as logits_of:
        expected = testing.run(
            name, arg=arg, prompt="Yes", tokenizer=path, script=logits_of, max_tokens=8
        )
    assert result.forks[0].token_ids == expected.forks[0].token_ids
    assert len(result.forks[0].token_ids) == len(tokens) + 8
    if name == "beam-search" and parallel == 8:
        assert result.usage.computed_tokens <= len(tokens) + 3 * 8

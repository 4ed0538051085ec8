"""Drafts on real llama.cpp, against the same run with none."""

import contextlib

import pytest

from tests.engine.serving import main_of
from tests.llama.rig import Rig
from tests.llama.serving import serve

WRITE = main_of(
    "with aici.draft(aici.get_arg(str)):\n"
    "    aici.set_result(await aici.gen_text(regex='[a-z ]{200}', max_tokens=40))"
)


def test_a_draft_changes_no_token(smollm):
    with contextlib.closing(Rig(smollm, ctx_size=512)) as rig:
        prompt = rig.vocabulary.tokenize("the days of the week are")
        (plain,) = rig.run(rig.job(WRITE, prompt, ""))
        text = plain.result
        guesses = text, f"{text[:40]} no{text[40:]}", text[:4] + text[::-1]
        right, half, wrong = (rig.run(rig.job(WRITE, prompt, guess))[0] for guess in guesses)
    assert [run.forks[0].token_ids for run in (right, half, wrong)] == [
        plain.forks[0].token_ids
    ] * 3
    assert right.usage.steps < plain.usage.steps / 3
    assert half.usage.drafted > half.usage.accepted > 0


def test_a_prediction_changes_no_seeded_token(smollm, tmp_path):
    """A pass of several tokens rounds its logits differently from a pass of one."""

    def story(seed, **options):
        return server.openai.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": "Write a story about a fox."}],
            max_tokens=32,
            seed=seed,
            **options,
        )

    with serve(tmp_path, smollm, "--ctx-size", 512) as server:
        for seed in range(3, 8):
            text = story(seed).choices[0].message.content
            predicted = story(seed, prediction={"type": "content", "content": text})
            assert predicted.choices[0].message.content == text
            assert predicted.usage.completion_tokens_details.accepted_prediction_tokens


@pytest.mark.parametrize(("kind", "drafts"), [("gemma2", True), ("mamba", False)])
def test_only_a_cache_that_can_be_cut_gets_drafts(models, kind, drafts):
    with contextlib.closing(Rig(models[kind])) as rig:
        (plain,) = rig.run(rig.job(WRITE, [5, 6, 7], ""))
        (ours,) = rig.run(rig.job(WRITE, [5, 6, 7], plain.result))
    assert ours.forks[0].token_ids == plain.forks[0].token_ids
    assert bool(ours.usage.drafted) == drafts

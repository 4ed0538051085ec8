"""Controllers' drafts on a real engine. The reference is the same request with no draft."""

import contextlib
import math
from collections import Counter
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engine.modes.logit_checks import stack
from tests.engine.serving import main_of
from vllm_aici.core.run import drafting

FORKING = """if await aici.fork(2):
    await aici.gen_text(max_tokens=LENGTH)
    aici.cancel_others()
else:
    await aici.gen_text(max_tokens=3)
    await aici.wait_vars("never")"""
REGEX = {"structured_outputs": StructuredOutputsParams(regex="([a-m][n-z ]){60}")}
LETTERS = "abcdefghijklmnopqrstuvwxyz "
# To another that the regex allows there, or the mask would cut the draft short.
OTHER_LETTER = str.maketrans(LETTERS, "bcdefghijklmaopqrstuvwxyz n")
HOT = {"temperature": 1.0, "seed": 7, "top_k": 20}
PENALIZED = {"frequency_penalty": 0.4, "repetition_penalty": 1.3, "logprobs": 2}
# The inner entries of a stack, and the request's own values. Slow modes take the first few.
CASES = [
    ([("no-repeat-ngram", {"n": 3})], {**REGEX, **HOT, **PENALIZED}),
    ([], PENALIZED),
    ([], REGEX),
    ([], HOT),
    ([], {"bad_words": ["ab", "e "], "min_tokens": 9}),
    ([("ban-phrases", {"phrases": ["e t", "aa", "ok"]})], {}),
    ([main_of(FORKING)], {}),
]


def drafting_from(text):
    return main_of(f"with aici.draft({text!r}):\n    await aici.rest()")


def ids_of(engine, text):
    return [engine.driver.context.vocabulary.tokenize(letter)[0] for letter in text]


@contextlib.contextmanager
def counting():
    """The draft tokens that are tried and kept meanwhile."""
    counts, count = Counter(), drafting.count

    def counted(run, sequence, drafted, accepted):
        counts.update(drafted=drafted, accepted=accepted)
        count(run, sequence, drafted, accepted)

    with mock.patch.object(drafting, "count", counted):
        yield counts


def assert_same(engine, ours, theirs):
    assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
    for own, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
        expected = {token: entry.logprob for token, entry in other.items()}
        found = {token: entry.logprob for token, entry in own.items()}
        assert found == pytest.approx(expected, abs=engine.mode.tolerance)


def drafts_change_no_token(engine):
    """Right, half-right and wrong drafts, beside a plain request that lists log probabilities."""
    length, prompt = engine.mode.edits + 6, engine.prompt(3, 21)
    # A tiny model's bytes are seldom text, and a draft is made of text.
    common = {"allowed_token_ids": ids_of(engine, LETTERS)}
    neighbour = SamplingParams(temperature=0, max_tokens=length, logprobs=2, ignore_eos=True)
    (alone,) = engine.generate([prompt], [neighbour])
    for entries, values in CASES[: engine.mode.runs]:
        entries = [e.replace("LENGTH", str(length)) if isinstance(e, str) else e for e in entries]
        values = {**common, "max_tokens": length, **values}
        if engine.scheduler.num_spec_tokens:  # vLLM's verification uses a seed in another way
            values["temperature"] = 0
        with counting() as counts:
            (plain,) = engine.generate([prompt], stack(drafting_from(""), *entries, **values))
            assert not counts
            text, middle = plain.outputs[0].text, length // 2
            wrong = text.translate(OTHER_LETTER)
            guesses = [
                text,
                text[:middle] + wrong[middle] + text[middle + 1 :],
                text[:3] + wrong[3:],
            ]
            params = [stack(drafting_from(guess), *entries, **values) for guess in guesses]
            *outputs, beside = engine.generate([prompt] * 4, [*params, neighbour])
        for output in outputs:
            assert_same(engine, output.outputs[0], plain.outputs[0])
        assert_same(engine, beside.outputs[0], alone.outputs[0])
        assert counts["drafted"] > counts["accepted"] > length // 4, (entries, values, counts)


def drafts_keep_the_distribution(engine):
    """Four letters from two, with the likeliest of the sixteen texts as the draft."""
    prompt, ids, count = engine.prompt(4, 9), ids_of(engine, "ab"), 320
    values = {"allowed_token_ids": ids, "temperature": 2.0, "max_tokens": 4}
    texts = [[ids[index >> place & 1] for place in range(4)] for index in range(16)]
    asking = SamplingParams(max_tokens=1, logprob_token_ids=ids, detokenize=False)
    starts = [text[:place] for text in texts for place in range(4)]
    rows = iter(engine.generate([prompt + start for start in starts], asking))
    expected = Counter()
    for text in texts:
        expected[tuple(text)] = count
        for token in text:
            row = next(rows).outputs[0].logprobs[0]
            weights = {each: math.exp(row[each].logprob / values["temperature"]) for each in ids}
            expected[tuple(text)] *= weights[token] / sum(weights.values())
    draft = engine.driver.context.vocabulary.detokenize(expected.most_common(1)[0][0]).decode()
    seen = Counter()
    with counting() as counts:
        for first in range(0, count, 8):
            seeds = range(first, first + 8)
            params = [stack(drafting_from(draft), seed=seed, **values) for seed in seeds]
            seen.update(
                tuple(o.outputs[0].token_ids) for o in engine.generate([prompt] * 8, params)
            )
    assert counts["drafted"] > counts["accepted"] > count // 16
    # With 15 degrees of freedom, chance passes this value once in a thousand times.
    assert sum((seen[text] - mean) ** 2 / mean for text, mean in expected.items()) < 37.7

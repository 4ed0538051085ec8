"""The suite that every back end passes: random forcing, masks, backtracks and forks, after which
each sampled token must be the one that a fresh run on the same tokens gives."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pytest

from vllm_aici.protocol import allows

SOURCE = (files("aici_bench") / "random_edits.py").read_text()


class Fresh(NamedTuple):
    """What the model makes of a sample's context with nothing cached."""

    best: int  # under the sample's mask
    best_logprob: float
    logprob: float  # of the token that was sampled


def argument(seed, ids, edits):
    # Runs that track log probabilities take another path through the sampler; half of them do.
    return {"ids": ids, "edits": edits, "seed": seed, "track": seed % 2 == 0, "fork": 2 + seed % 2}


def samples_of(results):
    """Each is a context, the allowed ids or `None`, the token, and perhaps its log probability."""
    samples = [sample for result in results for fork in result for sample in fork]
    assert len(samples) >= 2 * len(results)
    return samples


def compare(samples, answers, tolerance, exact):
    """Unless `exact`, rounding may decide between two tokens."""
    for (context, _, token, logprob), fresh in zip(samples, answers, strict=True):
        where = f"after {len(context)} tokens"
        assert fresh.logprob == pytest.approx(fresh.best_logprob, abs=tolerance), where
        assert logprob is None or logprob == pytest.approx(fresh.logprob, abs=tolerance), where
        assert token == fresh.best or not exact, where


def check(results, logits_of, vocabulary, tolerance=1e-6, exact=True):
    """For a back end whose model gives a whole row of logits for a list of tokens."""
    assert any(len(forks) > 1 for forks in results)
    text = [token for token in range(vocabulary.size) if allows(vocabulary.text_mask, token)]
    samples, answers = samples_of(results), []
    for context, allowed, token, _ in samples:
        row = np.array(logits_of(context), float)
        row -= np.logaddexp.reduce(row)
        best = (allowed or text)[row[allowed or text].argmax()]
        answers.append(Fresh(best, row[best], row[token]))
    compare(samples, answers, tolerance, exact)

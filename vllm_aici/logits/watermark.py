"""Tests a text for the mark that the `watermark` controller leaves."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_aici.logits import kernels
from vllm_aici.logits.arrays import NumpyArrays
from vllm_aici.logits.expression import key_number


class Detection(NamedTuple):
    scored: int  # distinct pairs of tokens; a pair that comes again is no further evidence
    green: int
    z_score: float
    p_value: float  # the chance of so many green tokens in a text with no mark


def detect(tokens: Sequence[int], key: str, fraction: float) -> Detection:
    if not 0 < fraction < 1:
        raise ValueError(f"the green fraction must lie between 0 and 1, not {fraction}")
    if not (pairs := set(itertools.pairwise(tokens))):
        raise ValueError("the text needs at least two tokens")
    previous, current = np.array(list(pairs), np.int64).T
    hashes = kernels.mix(kernels.mix(key_number(key.encode()), previous), current)
    green = int((kernels.unit(NumpyArrays(), hashes) < np.float32(fraction)).sum())
    n = len(pairs)
    z_score = (green - fraction * n) / math.sqrt(n * fraction * (1 - fraction))
    return Detection(n, green, z_score, _binomial_tail(green, n, fraction))


def _binomial_tail(k: int, n: int, chance: float) -> float:
    """The normal approximation would accuse short texts too readily."""
    terms = (
        math.lgamma(n + 1)
        - math.lgamma(i + 1)
        - math.lgamma(n - i + 1)
        + i * math.log(chance)
        + (n - i) * math.log1p(-chance)
        for i in range(k, n + 1)
    )
    return min(1.0, math.fsum(map(math.exp, terms)))

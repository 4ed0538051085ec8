import random

import pytest

from pyaici import testing
from tests import conformance
from vllm_aici.vocabulary import Vocabulary, byte_spec

VOCABULARY = Vocabulary(byte_spec())


def logits(tokens):
    noise = random.Random(str(tokens))
    return [noise.gauss(0, 2) for _ in range(VOCABULARY.size)]


@pytest.fixture(scope="module")
def results():
    arguments = [conformance.argument(seed, (0, 256), 20) for seed in range(4)]
    runs = [testing.run(conformance.SOURCE, arg=a, prompt=">", script=logits) for a in arguments]
    return [run.result for run in runs]


def test_the_scripted_model_conforms(results):
    conformance.check(results, logits, VOCABULARY)


def test_the_suite_notices_one_stale_position(results):
    with pytest.raises(AssertionError, match="after"):
        conformance.check(results, lambda tokens: logits([0, *tokens[1:]]), VOCABULARY)

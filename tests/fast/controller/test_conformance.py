import random
import re

import pytest

from pyaici import testing
from tests.languages import CONFORMANCE, CONTROLLERS, program
from vllm_aici.vocabulary import byte_spec

SIZE = byte_spec().vocab_size


def logits(tokens):
    """A model whose every choice depends on the whole context."""
    noise = random.Random(str(tokens))
    return [noise.random() for _ in range(SIZE)]


@pytest.mark.parametrize("name", CONFORMANCE)
def test_all_languages_give_the_same_tokens(name):
    case = CONFORMANCE[name]
    tokens = {}
    for language in CONTROLLERS:
        result = testing.run(program(language, case.source(language)), prompt=">", script=logits)
        for fork, pattern in zip(result.forks, case.patterns, strict=True):
            assert (fork.error, fork.finish_reason) == ("", "aici-stop"), language
            assert re.fullmatch(pattern, fork.text), language
        tokens[language] = [fork.token_ids for fork in result.forks]
    assert tokens["javascript"] == tokens["python"]
    assert tokens["declctrl"] == tokens["python"]

"""A toy model whose every logit depends on the whole context."""

import random

import numpy as np

from pyaici import testing
from vllm_aici.protocol import allows
from vllm_aici.vocabulary import Vocabulary, byte_spec

VOCABULARY = Vocabulary(byte_spec())
SIZE, EOS = VOCABULARY.size, VOCABULARY.eos_ids[0]
VALID = np.array([allows(VOCABULARY.valid_mask, token) for token in range(SIZE)])


def model(tokens, letters=b'abcde:"'):
    """It likes a few letters, so that it repeats itself, and it never ends."""
    row = np.random.default_rng(random.Random(str(tokens)).getrandbits(64)).normal(size=SIZE)
    row[list(letters)] += 4
    row[256:] = -30
    return row


def program(body):
    """`body` begins on line 6, and `x` is the logits."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    head = "import math\nimport pyaici.server as aici\nasync def main():\n"
    return f"{head}    await aici.GetPrompt()\n    x = aici.logits()\n{lines}aici.start(main())\n"


def run(source, **options):
    result = testing.run(source, **{"prompt": "ab", "script": model, "max_tokens": 30, **options})
    assert [fork.error for fork in result.forks if fork.error] == []
    return result

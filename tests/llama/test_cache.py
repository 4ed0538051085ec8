"""Random texts that share prefixes, through a small cache. Every row must be an uncached one."""

import contextlib
import random

import numpy as np
import pytest

from tests.llama.rig import reference
from vllm_aici.backends.llamacpp.batcher import Batcher, Query
from vllm_aici.backends.llamacpp.cache import Claim
from vllm_aici.backends.llamacpp.native import Llama
from vllm_aici.backends.llamacpp.options import LlamaOptions

OPTIONS = LlamaOptions(ctx_size=256, parallel=4, threads=1, prefill_chunk=24)


def worst_error(path):
    noise, texts, rows = random.Random(0), [[] for _ in range(6)], []
    claims = [Claim((rank,), None) for rank in range(len(texts))]
    with contextlib.closing(Llama(path, OPTIONS)) as llama:
        batcher = Batcher(llama)
        for _ in range(60):
            queries = []
            for index in sorted(noise.sample(range(len(texts)), 3)):
                base = texts[noise.choice([index, index, noise.randrange(len(texts))])]
                kept = max(0, len(base) - noise.choice([0, 0, 0, 1, 5, 40]))
                added = noise.choices(range(3, 600), k=noise.choice([1, 1, 8, 50]))
                texts[index] = text = (base[:kept] if kept < 150 else base[:60]) + added

                def take(_, row, text=text):
                    rows.append((text, row))

                queries.append(Query(claims[index], np.array(text, np.int32), len(text) - 1, take))
            while waiting := [query for query in queries if not query.done]:
                if planned := batcher.plan(waiting):
                    batcher.run(planned)
                else:
                    held = [claim for claim in claims if claim.slot]
                    batcher.cache.release(noise.choice(held))
        for claim in claims:
            batcher.cache.release(claim)
        assert batcher.cache.usage == 0
    with reference(path) as logits_of:
        return max(abs(row - logits_of(text)).max() for text, row in rows)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba"])
def test_every_row_equals_an_uncached_one(models, kind):
    assert worst_error(models[kind]) < 0.02


def test_resuming_outside_the_window_would_be_noticed(models, monkeypatch):
    monkeypatch.setattr(Llama, "can_resume", lambda *_: True)
    assert worst_error(models["gemma2"]) > 0.02

"""After a failed check, the model makes its next choice."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest

from tests.constraint_tools import BYTES, vocabulary_of
from tests.fast.generation.test_machine import wanting
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Bias, Sampled, Sampling, Splice, Step, allows

UNIQUE = {"type": "array", "uniqueItems": True}
WORDS = UNIQUE | {"items": {"type": "string"}}
MAP = {"type": "object", "additionalProperties": {"type": "integer"}}


def mixture(texts, noise=1e-9, vocabulary=BYTES):
    """A model that writes each text with its probability, and any other token with `noise`."""
    spelled = [([*vocabulary.tokenize(t), vocabulary.eos_ids[0]], p) for t, p in texts.items()]

    def logits(tokens):
        weights = np.zeros(vocabulary.size)
        for wanted, probability in spelled:
            if wanted[: len(tokens)] == tokens:
                weights[wanted[len(tokens)]] += probability
        return np.log(weights / (weights.sum() or 1) + noise)

    return logits


def write(schema, model, rng=None, vocabulary=BYTES, samples=None, **fields):
    """Play a host that knows biases and log probabilities. Without `rng` it is greedy."""
    generation = Generation(
        vocabulary, Generate(Source("json", (schema,)), max_tokens=99, **fields)
    )
    tokens, settled = [], 0
    while not isinstance(action := generation.next(), Stop):
        if isinstance(action, Splice):
            assert len(tokens) - action.backtrack >= settled, "it took back streamed text"
            tokens[len(tokens) - action.backtrack :] = action.ff_tokens
            continue
        settled = max(settled, len(tokens) if action.hold is None else action.hold)
        mask = np.unpackbits(np.frombuffer(action.mask, np.uint8), bitorder="little")
        logits = np.where(mask[: vocabulary.size], model(tokens), -np.inf)
        if bias := action.sampling.bias:
            logits[np.frombuffer(bias.ids, np.int32)] += np.frombuffer(bias.values, np.float32)
        weights = np.exp(logits - logits.max())
        token = rng.choices(range(len(weights)), weights)[0] if rng else int(logits.argmax())
        top = np.argsort(-logits, kind="stable")[: action.sampling.top] if action.private else []
        steps = [Step(token, 0.0, top=[(int(t), float(logits[t])) for t in top])]
        tokens.append(token)
        generation.take(Sampled(0, [token], token, steps if action.sampling.track else []))
        if samples is not None:
            samples.append(action)
    return vocabulary.detokenize(tokens).decode()


@pytest.mark.parametrize("family", [None, "byte-level"])
@pytest.mark.parametrize("noise", [1e-12, 1e-7])
@pytest.mark.parametrize(
    ("schema", "repeat", "other", "end"),
    [
        (WORDS, '["red", "red", "blue"]', '["red", "blue"]', '["red"]'),
        (WORDS, '["red", "red"]', '["red", "reindeer"]', '["red"]'),
        (WORDS, '[\n  "red",\n  "red"\n]', '[\n  "red",\n  "tan"\n]', '[\n  "red"\n]'),
        (UNIQUE, "[1, 1, 2]", "[1, 12]", "[1]"),
        (UNIQUE, '[{"a": 1}, {"a": 1}]', '[{"a": 1}, {"a": 2}]', '[{"a": 1}]'),
        (MAP, '{"red": 1, "red": 2}', '{"red": 1, "blue": 2}', '{"red": 1}'),
    ],
)
def test_a_repeat_gives_way_to_another_item_or_the_end(schema, repeat, other, end, noise, family):
    vocabulary = vocabulary_of(family) if family else BYTES

    def reply(texts):
        return write(schema, mixture(texts, noise, vocabulary), vocabulary=vocabulary)

    assert reply({repeat: 0.7, other: 0.2, end: 0.1}) == other
    assert reply({repeat: 0.7, other: 0.1, end: 0.2}) == end
    assert reply({repeat: 0.998, other: 0.0015, end: 0.0005}) == other
    assert json.loads(reply({repeat: 1})) == json.loads(end)


def test_what_is_left_of_several_items_adds_up():
    texts = {'["a", "a"]': 0.5, '["a", "b"]': 0.16, '["a", "c"]': 0.14, '["a"]': 0.2}
    assert write(WORDS, mixture(texts)) == '["a", "b"]'


def test_each_failed_text_is_taken_off_in_turn():
    texts = {'["a", "b", "a"]': 0.5, '["a", "b", "b"]': 0.3, '["a", "b", "c"]': 0.08}
    assert write(WORDS, mixture(texts | {'["a", "b"]': 0.12})) == '["a", "b"]'
    assert write(WORDS, mixture(texts | {'["a", "b"]': 0.05})) == '["a", "b", "c"]'


def test_a_sampled_retry_follows_the_model_among_valid_texts():
    model = mixture({'["a","a"]': 0.7, '["a","b"]': 0.1, '["a"]': 0.2})
    rng = random.Random(0)
    counts = Counter(write(WORDS, model, rng) for _ in range(300))
    assert counts.keys() == {'["a","b"]', '["a"]'}
    assert abs(counts['["a"]'] - 200) < 3 * math.sqrt(300 * 2 / 9)


def test_a_programs_own_bias_still_counts():
    model = mixture({'["a","a"]': 0.7, '["a","b"]': 0.2, '["a","c"]': 0.1})
    bias = Bias(np.int32([ord("c")]).tobytes(), np.float32([1]).tobytes())
    assert write(WORDS, model, sampling=Sampling(bias=bias)) == '["a","c"]'


def test_a_reply_with_no_fault_reads_no_probabilities():
    samples = []
    write(WORDS, mixture({'["a", "b"]': 1}), samples=samples)
    assert all(sample.sampling == Sampling() and not sample.private for sample in samples)


def test_a_finished_generation_can_be_revised_or_refused_from_outside():
    def finish(generation, tokens):
        while not isinstance(action := generation.next(), Stop):
            if isinstance(action, Splice):
                tokens[len(tokens) - action.backtrack :] = action.ff_tokens
                continue
            ranked = wanting("one two", "one 2!")(tokens)
            tokens.append(next(token for token in ranked if allows(action.mask, token)))
            generation.take(Sampled(0, tokens[-1:], tokens[-1]))
        return BYTES.detokenize(tokens).decode()

    generation, tokens = Generation(BYTES, Generate()), []
    assert finish(generation, tokens) == "one two"
    generation.revise(4, BYTES.tokenize("2"))
    assert finish(generation, tokens) == "one 2!"
    generation.refuse(6, 7)  # its EOS
    assert finish(generation, tokens) == "one 2!_"
    generation.refuse(4, 5)
    assert finish(generation, tokens) == "one two"
    generation.refuse(4, 5)  # what was refused there before stays so
    assert finish(generation, tokens) == "one "

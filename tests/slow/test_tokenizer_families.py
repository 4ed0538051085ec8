"""Real tokenizers: byte-level BPE, SentencePiece with byte fallback, and tiktoken's style."""

import json
import random
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.constraint_tools import FAMILIES, mistral_tokenizer, vocabulary_of, walk
from vllm_aici.generation.constraints import ChooseConstraint, JsonConstraint
from vllm_aici.generation.matcher import BYTE_MODE, Matcher, regex_terminal
from vllm_aici.generation.tokenset import TokenSet

NAMES = ["a", "name", 'q"uote', "é/ü", "two words", "<|im_end|>", "</s>", "[INST]"]


def random_schema(rng, depth=0):
    low = rng.randint(-20, 20)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "string"]},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 500)},
        {"type": "integer", "multipleOf": rng.randint(2, 9), "minimum": 0, "maximum": 999},
        {"type": "number", "exclusiveMinimum": low / 4, "maximum": low / 4 + 2.5},
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 9)},
        {"type": "string", "pattern": rng.choice([r"^[A-Z]{2}-\d{3}$", '^["\\\\é]+$'])},
        {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
        {"enum": [*rng.sample(NAMES, 3), low, None, [1, {"k": 2.5}]]},
        {"const": rng.choice(NAMES)},
        {"$ref": "#/$defs/list"},
    ]
    kind = rng.choice(["object", "object", "array", "anyOf", *["leaf"] * depth * 3])
    if kind == "leaf" or depth == 3:
        return rng.choice(leaves)
    children = [random_schema(rng, depth + 1) for _ in range(rng.randint(2, 3))]
    if kind == "anyOf":
        return {"anyOf": children}
    if kind == "array":
        counts = {"minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 4)}
        return {"type": "array", "items": children[0], "prefixItems": children[1:], **counts}
    names = rng.sample(NAMES, len(children))
    return {
        "type": "object",
        "properties": dict(zip(names, children, strict=True)),
        "required": names[: rng.randint(0, len(names))],
        "additionalProperties": rng.choice([False, {"type": "integer"}]),
    }


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "pattern",
    ["", "a*", r"( [a-z]+[,.]?)+ THE_END", r"(?u)\w{2}é?", r"\xff?[^a]{3}", "yes|yesterday"],
)
def test_a_regex_alone_gives_the_masks_of_one_inside_another_grammar(family, pattern):
    vocabulary, rng = vocabulary_of(family), random.Random(pattern)
    grammar = f"{BYTE_MODE}start: {regex_terminal(pattern)}"
    for _ in range(5):
        flat, nested = (Matcher(vocabulary, "", grammar, is_users=each) for each in (False, True))
        for _ in range(6):
            assert flat.forced_tokens() == nested.forced_tokens()
            assert (flat.allowed().mask, flat.is_complete()) == (
                nested.allowed().mask,
                nested.is_complete(),
            )
            allowed = TokenSet(vocabulary.size)
            allowed.add_mask(flat.allowed().mask)
            allowed.remove_mask(vocabulary.eos_mask)
            if not allowed.num_set():
                break
            token = rng.choice(list(allowed.ids()))
            flat.consume(token)
            nested.consume(token)


def test_the_zygotes_warm_up_runs_to_its_end():
    # In a process of its own, because a guest takes over the alarm signal.
    source = (
        "from tests.constraint_tools import BYTES, FAMILIES, vocabulary_of\n"
        "from vllm_aici.sandbox.child.warmup import warm_up\n"
        "print([warm_up(each) for each in (BYTES, *map(vocabulary_of, FAMILIES))])"
    )
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=root, timeout=300)
    assert printed.decode().splitlines()[-1] == str([""] * (1 + len(FAMILIES)))


@pytest.mark.parametrize("family", FAMILIES)
def test_completions_of_generated_schemas_are_valid(family):
    rng = random.Random(family)
    node = {"properties": {"next": {"$ref": "#/$defs/list"}}, "additionalProperties": False}
    finished = 0
    for _ in range(60):
        schema = {**random_schema(rng), "$defs": {"list": {"type": "object", **node}}}
        constraint = JsonConstraint(vocabulary_of(family), schema)
        # The masks alone are on trial, as a walk cannot take back a repeated key or a decoy.
        constraint.eos_allowed()
        constraint.checks()
        if text := walk(constraint, rng):
            jsonschema.validate(json.loads(text), schema)
            finished += 1
    assert finished >= 50


@pytest.mark.parametrize("family", FAMILIES)
def test_text_survives_tokenizing(family):
    vocabulary = vocabulary_of(family)
    for text in ["foot", "  two  spaces ", "日本語 🦜\n\t", "</s>[INST]<|im_end|>"]:
        data = text.encode()
        for end in range(len(data) + 1):
            assert vocabulary.detokenize(vocabulary.tokenize(data[:end], False)) == data[:end]


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_of_text_meet_with_no_added_space(family):
    vocabulary = vocabulary_of(family)
    start = vocabulary.detokenize(vocabulary.tokenize("foot") + vocabulary.tokenize("ball "))
    choice = walk(ChooseConstraint(vocabulary, ["club", "pitch"]), random.Random(0))
    assert start + choice in (b"football club", b"football pitch")


@pytest.mark.parametrize(("family", "lead"), [("sentencepiece", " "), ("tiktoken", "")])
def test_mistral_ids_are_the_tokenizers_own(family, lead):
    text = "Hello, naïve world! 12345 🦜"
    expected = mistral_tokenizer(family).encode(text, bos=False, eos=False)
    assert vocabulary_of(family).tokenize(lead + text + "[INST]") == [*expected, 3]

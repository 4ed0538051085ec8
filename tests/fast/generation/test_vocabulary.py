import json
import random

import msgspec
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.constraint_tools import BYTES
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import TokenizerSpec, Vocabulary, load_spec, spec_from_tokenizer


def members(mask):
    return {token for token in range(len(mask) * 8) if mask[token // 8] >> token % 8 & 1}


def save_sentencepiece(folder, style, **config):
    """A tiny tokenizer that adds a leading space, in either of the ways that Llama's do."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    model = models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        stages = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(stages)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", lstrip=True)])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    (folder / "config.json").write_text(json.dumps(config))
    return Vocabulary(load_spec(folder))


@pytest.mark.parametrize("style", ["metaspace", "prepend"])
def test_no_space_is_added_or_lost(tmp_path, style):
    vocabulary = save_sentencepiece(tmp_path, style)
    for text in ["a", " a", "ab  a ", "é\n", "<think>a"]:
        assert vocabulary.detokenize(vocabulary.tokenize(text)) == text.encode()
    assert vocabulary.detokenize(vocabulary.tokenize("a </s>a")) == b"a a"
    assert vocabulary.detokenize(vocabulary.tokenize_prompt("a")) == b" a"


def test_greedy_tokens_are_the_longest_that_fit():
    rng = random.Random(0)

    def word(longest):
        return bytes(rng.choices(b"abc", k=rng.randint(1, longest)))

    for _ in range(50):
        tokens = (b"", b"a", b"b", b"c", *(word(5) for _ in range(20)))
        spec = TokenizerSpec(vocab_size=len(tokens), eos_ids=(0,), tokens=tokens, special_tokens=())
        vocabulary = Vocabulary(spec)
        text = word(40)
        for token in vocabulary.tokenize(text):
            fitting = [(len(t), i) for i, t in enumerate(tokens) if text.startswith(t)]
            assert token == max(fitting)[1]
            text = text[len(tokens[token]) :]
        assert not text


def test_special_and_added_tokens(tmp_path):
    vocabulary = save_sentencepiece(tmp_path, "metaspace", eos_token_id=[1, 2])
    assert vocabulary.eos_ids == [2, 1]
    assert vocabulary.tokenize("</s>") == [vocabulary.special_token("</s>")] == [2]
    assert vocabulary.detokenize(vocabulary.tokenize("</s>", special=False)) == b"</s>"
    assert vocabulary.tokenize("<think>", special=False) == [vocabulary.special_token("<think>")]
    assert members(vocabulary.valid_mask) - members(vocabulary.text_mask) == {0}
    with pytest.raises(ValueError, match="no special token '<nope>'"):
        vocabulary.special_token("<nope>")


@pytest.mark.parametrize("width", [262, 320])
def test_logits_narrower_or_wider_than_the_tokenizer(tmp_path, width):
    vocabulary = save_sentencepiece(tmp_path, "metaspace", vocab_size=width)
    assert members(vocabulary.valid_mask) == set(range(min(width, 264)))
    tokens = vocabulary.tokenize(" a<think>")
    assert max(tokens) < width
    assert vocabulary.detokenize(tokens) == b" a<think>"


@pytest.mark.parametrize("text", [b"a\xe2\x82", b"\x82a", b"a\xffb\xc3", b""])
def test_invalid_utf8_goes_by_bytes(tmp_path, text):
    vocabulary = save_sentencepiece(tmp_path, "metaspace")
    assert vocabulary.detokenize(vocabulary.tokenize(text)) == text


def test_bad_input_is_named(tmp_path):
    with pytest.raises(ValueError, match="token -1 is outside"):
        BYTES.detokenize([-1])
    with pytest.raises(ValueError, match="the tokenizer float"):
        spec_from_tokenizer(1.5, vocab_size=10, eos_ids=[0])
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        load_spec(tmp_path)


def test_a_spec_survives_the_wire():
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(BYTES.spec), type=TokenizerSpec) == (
        BYTES.spec
    )


def test_repr():
    assert BYTES.tokens_repr([97, 10, 200, 256, 257]) == '"a‧\\n‧\\xc8‧≺EOS≻‧≺<|im_start|>≻"'


@pytest.mark.parametrize("text", [b"a", b"ab", b"bab", b"abba", b"c"])
def test_searches_agree_with_a_scan(text):
    tokens = (b"", b"a", b"b", b"ab", b"ba", b"bab", b"ab", b"abab", b"bb")
    vocabulary = Vocabulary(
        TokenizerSpec(vocab_size=9, eos_ids=(0,), tokens=tokens, special_tokens=())
    )

    def scan(wanted):
        return {token for token, piece in enumerate(tokens) if piece and wanted(piece)}

    suffixes = tuple(text[start:] for start in range(1, len(text)))
    assert members(vocabulary.tokens_containing(text)) == scan(lambda p: text in p)
    assert members(vocabulary.tokens_starting_with(text)) == scan(lambda p: p.startswith(text))
    assert members(vocabulary.tokens_that_may_begin(text)) == scan(
        lambda p: p.startswith(text) or text.startswith(p)
    )
    assert members(vocabulary.tokens_that_may_complete(text)) == scan(
        lambda p: text in p or p.startswith(suffixes)
    )


def test_token_set():
    tokens = TokenSet(35)
    tokens[34] = tokens[3] = True
    assert (len(tokens), list(tokens.ids()), tokens.bits) == (35, [3, 34], b"\x08\0\0\0\x04\0\0\0")
    tokens.set_all(True)
    tokens[3] = False
    assert (tokens.num_set(), tokens[3], tokens[4]) == (34, False, True)
    for outside in (-1, 35):
        with pytest.raises(IndexError):
            tokens[outside] = True

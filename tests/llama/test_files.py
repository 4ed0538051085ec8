"""GGUF files: their tokenizers in the jail, and bad ones."""

import json
import random

import gguf
import llama_cpp
import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers.pre_tokenizers import ByteLevel

from pyaici import testing
from tests.engine.serving import main_of
from tests.llama import tiny
from tests.llama.serving import aici, finish

PIECES = [*"ab Z09.,'\n\t", "  ", " the", "'s", "12345", "é", "日本語", "🙂", "Привет", "\r\n"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed % 30 + 1)) for seed in range(200)]


def tokenized_in_the_jail(path, texts):
    body = "import json\naici.set_result([aici.tokenize(t) for t in json.loads(aici.get_arg())])"
    return testing.run(main_of(body), arg=texts, tokenizer=path).result


def tokenized_by_llama(path, texts):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=False, special=True) for text in texts]


def test_a_byte_level_tokenizer(smollm):
    texts = [*TEXTS, "a<|im_end|>\n<|im_start|> b"]
    assert tokenized_in_the_jail(smollm, texts) == tokenized_by_llama(smollm, texts)


def test_a_very_long_word_does_not_crash_the_tokenizer(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "words.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")  # llama.cpp applies this one's rules with std::regex
    writer.add_token_list([*sorted(ByteLevel.alphabet()), "aa"])
    writer.add_token_merges(["a a"])
    writer.add_eos_token_id(0)
    tiny.save(writer)
    body = """\
for unit in "a", " ", "?", "/\\n", "e\u0301":
    text = unit * (60_000 // len(unit))
    assert aici.detokenize(aici.tokenize(text)).decode() == text"""
    (fork,) = testing.run(
        main_of(body), tokenizer=path, step_cpu_ms=20_000, init_timeout_ms=60_000
    ).forks
    assert (fork.finish_reason, fork.error) == ("aici-stop", "")


def test_a_sentencepiece_tokenizer(tmp_path):
    path = tiny.build(tmp_path / "spm.gguf", vocab_size=32000)
    # A prompt gets a space before it, and text from the middle of a document does not.
    spaced = tokenized_in_the_jail(path, [" " + text for text in TEXTS])
    assert spaced == tokenized_by_llama(path, TEXTS)
    original = SentencePieceProcessor(model_proto=tiny.SENTENCEPIECE.read_bytes())
    text = "Grüße aus 日本, 12 🙂"
    result = testing.run(main_of(f"await aici.FixedTokens({text!r})"), prompt=text, tokenizer=path)
    assert result.forks[0].text == text
    assert result.forks[0].token_ids[: len(original.encode(text)) + 1] == [
        1,
        *original.encode(text),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "No such file"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: data[:500], "cut or unsupported"),
        (lambda data: data[:-5000], "not within the file bounds"),
        (lambda data: data.replace(b"llama", b"lemur", 1), "unknown model architecture: 'lemur'"),
    ],
    ids=["missing", "empty", "other", "cut-header", "cut-weights", "unsupported"],
)
def test_a_bad_file_gets_one_line(models, tmp_path, damage, message):
    path = tmp_path / "bad.gguf"
    if damage:
        path.write_bytes(damage(models["llama"].read_bytes()))
    done = finish(aici("serve", path, "--port", 0, "--aici-store", tmp_path / "store"))
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and str(path) in line and message in line


def test_the_benchmark(models):
    flags = "--gguf", models["llama"], "--only", "llama-decode,llama-fork", "--repeats", 1
    done = finish(aici("bench", *flags, "--format", "json", "-q"))
    assert done.returncode == 0, done.stderr
    *decoding, fork = json.loads(done.stdout)["rows"]
    assert [row["value"] > 0 for row in decoding] == [True, True] and fork["verdict"] == "met"

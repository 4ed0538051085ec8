"""The libraries that turn text into ids, behind one interface."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Tokenizer

from vllm_aici.vocabulary.spec import TokenizerSpec

Encode = Callable[[str], list[int]]

# Protobuf merges concatenated messages. This SentencePiece model only turns off its normalizer's
# `add_dummy_prefix` and `remove_extra_whitespaces`, for which the library has no stable call.
_KEEP_SPACES = bytes.fromhex("1a04 1800 2000")
# From version 1 a `Tokenizer` only describes one.
_COMPILES = hasattr(Tokenizer, "compile")


class Encoders(NamedTuple):
    # Text from the middle of a document: nothing is added, and no special token is recognized.
    plain: Encode
    # A whole prompt, as the model's own tokenizer sees it, given whether to add BOS and the like.
    prompt: Callable[[str, bool], list[int]] | None = None


def build_encoders(spec: TokenizerSpec, greedy: Callable[[bytes], list[int]]) -> Encoders:
    match spec.encoder:
        case "huggingface":
            return _huggingface(spec)
        case "sentencepiece":
            return _sentencepiece(spec)
        case "tiktoken":
            return _tiktoken(spec)
        case "gguf":
            return _gguf(spec)
        case "greedy":
            return Encoders(lambda text: greedy(text.encode()))


def use_no_threads() -> None:
    """For a process that forks, since threads do not survive that."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if _COMPILES:
        tokenizers.set_max_threads(1)


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    return tokenizer.added_tokens if _COMPILES else tokenizer.get_added_tokens_decoder()


def read_tokenizer(tokenizer_json: str) -> Any:
    """What encodes and has the vocabulary, in either major version of `tokenizers`."""
    tokenizer: Any = Tokenizer.from_str(tokenizer_json)
    return tokenizer.compile() if _COMPILES else tokenizer


def _huggingface(spec: TokenizerSpec) -> Encoders:
    config = json.loads(spec.model)
    config.update(padding=None, truncation=None)
    native = read_tokenizer(json.dumps(config))

    config["normalizer"] = _keeping_spaces(config.get("normalizer"))
    config["pre_tokenizer"] = _keeping_spaces(config.get("pre_tokenizer"))
    for added in config.get("added_tokens", []):
        added.update(lstrip=False, rstrip=False)
    plain = read_tokenizer(json.dumps(config))
    options = {"add_special_tokens": False}
    if _COMPILES:
        options["encode_special_tokens"] = True
    else:
        plain.encode_special_tokens = True
        plain.model = native.model  # one copy of the large part

    return Encoders(
        lambda text: plain.encode(text, **options).ids,
        lambda text, add_bos: native.encode(text, add_special_tokens=add_bos).ids,
    )


def _keeping_spaces(stage: dict[str, Any] | None) -> dict[str, Any] | None:
    """A normalizer or pre-tokenizer, less its habits of adding and dropping spaces."""
    if stage is None or stage["type"] in ("Prepend", "Strip", "WhitespaceSplit"):
        return None
    match stage["type"]:
        case "Sequence":
            key = "normalizers" if "normalizers" in stage else "pretokenizers"
            return {**stage, key: [kept for s in stage[key] if (kept := _keeping_spaces(s))]}
        case "Metaspace":
            return {**stage, "prepend_scheme": "never", "add_prefix_space": None}
        case "ByteLevel":
            return {**stage, "add_prefix_space": False}
        case "Replace" if stage["pattern"] == {"Regex": " {2,}"}:
            return None
    return stage


def _gguf(spec: TokenizerSpec) -> Encoders:
    from vllm_aici.vocabulary.gguf import GgufTokenizer

    native = GgufTokenizer(Path(os.fsdecode(spec.model)))
    return Encoders(
        native.keeping_spaces().encode, lambda text, add_bos: native.encode(text, add_bos, True)
    )


# The next two libraries come with vLLM, and only Mistral's own formats need them.


def _sentencepiece(spec: TokenizerSpec) -> Encoders:
    from sentencepiece import SentencePieceProcessor

    return Encoders(SentencePieceProcessor(model_proto=spec.model + _KEEP_SPACES).encode)


def _tiktoken(spec: TokenizerSpec) -> Encoders:
    from tiktoken import Encoding

    ranks = {text: token for token, text in enumerate(spec.tokens) if text}
    encoding = Encoding("", pat_str=spec.model.decode(), mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # the encoder has made its own copy, and would keep this one only to be pickled
    return Encoders(encoding.encode_ordinary)

"""A tokenizer as plain data."""

from typing import Literal

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    """The text that opens a model's thinking, and the text between that and its answer."""

    open: str
    close: str
    # Without `open`, a reply is thinking all the same, is malformed, or is the answer.
    start: Literal["implied", "required", "optional"] = "implied"
    end_ids: tuple[int, ...] = ()  # the tokens that end thinking; if none, the text `close` does


class TokenizerSpec(Struct, frozen=True, kw_only=True):
    """Enough to build a `Vocabulary` with no files. Hashable, and encodable with MessagePack."""

    vocab_size: int  # the width of the logits, which need not be the tokenizer's size
    eos_ids: tuple[int, ...]  # the main one first
    tokens: tuple[bytes, ...]  # each id's text; empty for special tokens and unused ids
    special_tokens: tuple[tuple[str, int], ...]  # spelling and id
    added_ids: tuple[int, ...] = ()  # tokens that keep their text, and that no merge has made
    encoder: Literal["gguf", "greedy", "huggingface", "sentencepiece", "tiktoken"] = "greedy"
    model: bytes = b""  # for the encoder: tokenizer.json, a proto, a split pattern or a path
    chat_template: str | None = None
    tool_chat_template: str | None = None  # where the model has another one for calls with tools
    template_tokens: tuple[tuple[str, str], ...] = ()  # such as ("bos_token", "<s>")
    reasoning: Reasoning | None = None  # as the server's reasoning parser reads it
    tool_parser: str | None = None  # vLLM's name for the format of the model's calls

    def __repr__(self) -> str:
        return f"TokenizerSpec({self.encoder}, {self.vocab_size} logits, EOS {self.eos_ids})"

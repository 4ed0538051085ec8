"""The tokenizer, sets of tokens, and the sequence's own tokens."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from vllm_aici.controller.chat import FIXED_KWARGS, render_chat
from vllm_aici.controller.checks import as_bytes, check_tokens
from vllm_aici.controller.session import current
from vllm_aici.generation import tokenset

Token: TypeAlias = int


class TokenSet(tokenset.TokenSet):
    """A set of the model's tokens, empty at first. `ts[token] = True` adds one."""

    def __init__(self) -> None:
        super().__init__(current().vocabulary.size)


def all_tokens() -> TokenSet:
    tokens = TokenSet()
    tokens.set_all(True)
    return tokens


def get_tokens() -> list[Token]:
    """The live list of the sequence's tokens, prompt included. Do not change it."""
    session = current()
    if not isinstance(session.tokens, list):
        session.tokens = session.tokens[:]
    return session.tokens


def get_prompt_len() -> int:
    session = current()
    return len(session.prompt) if session.started else 0


def tokenize(text: str | bytes, special: bool = True) -> list[Token]:
    """With `special=False`, the spelling of a special token or another marker stays plain text."""
    vocabulary, data = current().vocabulary, as_bytes("text", text)
    return vocabulary.tokenize(data) if special else vocabulary.tokenize_text(data)


def detokenize(tokens: Iterable[Token]) -> bytes:
    """Special tokens, EOS included, give no bytes."""
    session = current()
    return session.vocabulary.detokenize(check_tokens(session.link, list(tokens)))


def is_canonical(tokens: Sequence[Token]) -> bool:
    """Whether decoding and tokenizing again gives the same ids. Special tokens stay as they are."""
    session = current()
    runs: list[list[Token]] = [[]]
    for token in check_tokens(session.link, tokens):
        if session.vocabulary.detokenize([token]):
            runs[-1].append(token)
        else:
            runs.append([])
    return all(session.vocabulary.tokenize(detokenize(run), special=False) == run for run in runs)


def eos_token() -> Token:
    return current().vocabulary.eos_ids[0]


def eos_tokens() -> list[Token]:
    """Every id that the model ends a text with, the main one first."""
    return list(current().vocabulary.eos_ids)


def special_token(text: str) -> Token:
    """The id of the special token spelled `text`."""
    return current().vocabulary.special_token(text)


def token_repr(token: Token) -> str:
    return current().vocabulary.token_repr(token)


def tokens_repr(tokens: Iterable[Token]) -> str:
    return current().vocabulary.tokens_repr(tokens)


def chat(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    append: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    *,
    special: bool = False,
) -> list[Token]:
    """The messages in the model's chat template, ready for the reply.

    With `append`, they are further turns of the conversation in the sequence.
    `chat_template_kwargs` go to the template, on top of the request's and the server's.
    The messages stay text, unless `special` lets them spell the template's markers.
    """
    session = current()
    # vLLM's own routes take these too, where they concern the request's prompt alone.
    inherited = json.loads(session.link.chat.template_kwargs)
    kwargs = {name: value for name, value in inherited.items() if name not in FIXED_KWARGS}
    kwargs.update(chat_template_kwargs or {})
    return render_chat(session.vocabulary, messages, tools, append, session.tokens, kwargs, special)

"""Text to tokens and back, by AICI's rules."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial

from vllm_aici.isolation import salted_cache
from vllm_aici.protocol import allows, mask_bytes
from vllm_aici.vocabulary.encoders import build_encoders
from vllm_aici.vocabulary.index import Spellings, TokenIndex, bit_set
from vllm_aici.vocabulary.markers import Markers, Part
from vllm_aici.vocabulary.spec import TokenizerSpec

# How the error handler `surrogateescape` shows bytes that are not UTF-8.
_INVALID_BYTES = re.compile("([\udc80-\udcff]+)")


class Vocabulary:
    """A model's tokens. Once built it needs no files or threads, so it survives a fork.

    Masks are `bytes` in the protocol's layout. The `tokens_*` searches never return special
    tokens. They keep their latest results, and share `index`, which is built on first use.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec
        self.size = spec.vocab_size
        self.eos_ids = [token for token in dict.fromkeys(spec.eos_ids) if 0 <= token < self.size]
        if not self.eos_ids:
            raise ValueError(f"the model has no EOS token among its {self.size} logits")

        self._special_ids = {name: t for name, t in spec.special_tokens if t < self.size}
        self._special_names = {token: name for name, token in spec.special_tokens}
        # A prompt may hold ids that the model reads but cannot produce, so keep them all.
        self._texts = list(spec.tokens) + [b""] * (self.size - len(spec.tokens))
        for token in self.eos_ids:
            self._texts[token] = b""
        #: The bytes of each of the `size` ids. Special tokens and padding have none.
        self.tokens = self._texts[: self.size]

        self._spellings = Spellings(self.tokens)
        ordinary = self._spellings.ids
        #: The ids that exist in both the tokenizer and the logits.
        self.valid_mask = self.mask_of([*ordinary, *self.eos_ids, *self._special_ids.values()])
        #: Ordinary tokens and the EOS ids.
        self.text_mask = self.mask_of([*ordinary, *self.eos_ids])
        self.eos_mask = self.mask_of(self.eos_ids)

        names = sorted(self._special_ids, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self.markers = Markers(spec)
        self._encoders = build_encoders(spec, self._tokenize_greedily)

    def tokenize(self, text: str | bytes, special: bool = True) -> list[int]:
        """The ids of `text`, with no BOS and no added space. Invalid UTF-8 goes by its bytes.

        With `special=False`, the spellings of special tokens stay plain text, while an added token
        such as `<think>` is still recognized, as the model would write it. See `tokenize_text`.
        """
        if not isinstance(text, str):
            text = str(text, errors="surrogateescape")
        tokens: list[int] = []
        for i, part in enumerate(self._special_pattern.split(text) if special else [text]):
            if i % 2:
                tokens.append(self._special_ids[part])
                continue
            for j, piece in enumerate(_INVALID_BYTES.split(part)):
                if j % 2:
                    tokens += self._tokenize_greedily(piece.encode(errors="surrogateescape"))
                elif piece:
                    tokens += self._tokenize_plain(piece)
        return tokens

    def tokenize_prompt(self, text: str, add_bos: bool = True) -> list[int]:
        """The ids that the model's own tokenizer gives a whole prompt, leading space and all."""
        if self._encoders.prompt:
            return self._encoders.prompt(text, add_bos)
        bos = dict(self.spec.template_tokens).get("bos_token", "") if add_bos else ""
        return self.tokenize(bos + text)

    def tokenize_text(self, text: str | bytes) -> list[int]:
        """The ids of a user's text, in which the spelling of any marker stays text."""
        tokens = []
        for token in self.tokenize(text, special=False):
            spelling = self.tokens[token]
            if token in self.markers.ids and len(spelling) > 1:
                tokens += self.tokenize_text(spelling[:-1]) + self.tokenize_text(spelling[-1:])
            else:
                tokens.append(token)
        return tokens

    def tokenize_parts(self, parts: Iterable[Part], is_prompt: bool = False) -> list[int]:
        """The ids of the parts as one text, where a marker counts only outside users' parts.

        Unless a user's part spells some of a marker, they are the ids that `tokenize` gives, or
        with `is_prompt`, that `tokenize_prompt` gives.
        """
        encode: Callable[[str], list[int]] = self.tokenize
        if is_prompt:
            encode = partial(self.tokenize_prompt, add_bos=False)
        pieces = self.markers.split(parts)
        tokens = encode("".join(pieces))
        found = sum(token in self.markers.ids for token in tokens)
        if found <= len(pieces) // 2 and not any(map(self.markers.pattern.search, pieces[::2])):
            return tokens

        # A tokenizer starts afresh at each marker, so only the texts at fault need to change.
        tokens, start = [], 0
        for i in range(0, len(pieces), 2):
            if not self.markers.ids.isdisjoint(encode(pieces[i])):
                tokens += encode("".join(pieces[start:i])) + self.tokenize_text(pieces[i])
                start = i + 1
        return tokens + encode("".join(pieces[start:]))

    def detokenize(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.token_bytes, tokens))

    def spell(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, with special tokens by their names."""
        names = self._special_names
        pieces = (self.token_bytes(token) or names.get(token, "").encode() for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """Empty for a special token. Raises `ValueError` for an id that does not exist."""
        if not 0 <= token < len(self._texts):
            raise ValueError(f"token {token} is outside the vocabulary of {self.size}")
        return self._texts[token]

    def special_token(self, text: str) -> int:
        """The id of a special token, or of an added one like `<think>`; else `ValueError`."""
        if text in self._special_ids:
            return self._special_ids[text]
        if not (spelled := self._spellings.exactly(text.encode())):
            raise ValueError(f"the model has no special token {text!r}")
        return spelled[-1]

    def special_name(self, token: int) -> str:
        """What a token without bytes is called, such as `<|im_end|>`."""
        return self._special_names.get(token, "EOS" if token in self.eos_ids else str(token))

    def token_repr(self, token: int) -> str:
        """Text for logs: `" there"`, `"\\\\n"`, `"≺EOS≻"` or `"≺<|im_start|>≻"`."""
        if token == self.eos_ids[0]:
            return "≺EOS≻"
        if text := self.token_bytes(token):
            shown = text.decode(errors="backslashreplace")
            return "".join(char if char.isprintable() else repr(char)[1:-1] for char in shown)
        return f"≺{self._special_names.get(token, token)}≻"

    def tokens_repr(self, tokens: Iterable[int]) -> str:
        return '"' + "‧".join(map(self.token_repr, tokens)) + '"'

    def mask_of(self, tokens: Iterable[int]) -> bytes:
        return self.mask_from(bit_set(tokens, self.size))

    @cached_property
    def index(self) -> TokenIndex:
        return TokenIndex(self.tokens, self._spellings)

    @salted_cache(64)
    def tokens_containing(self, piece: bytes) -> bytes:
        return self.mask_from(self.index.containing(piece))

    @salted_cache(64)
    def tokens_starting_with(self, piece: bytes) -> bytes:
        return self.mask_from(self.index.starting_with(piece))

    @salted_cache(64)
    def tokens_that_may_begin(self, text: bytes) -> bytes:
        """The tokens that are a prefix of `text`, or that start with it."""
        return self.mask_from(self.index.prefixes_of(text) | self.index.starting_with(text))

    @salted_cache(64)
    def tokens_that_may_complete(self, text: bytes) -> bytes:
        """The tokens in which `text` can end: they contain it, or start with a proper suffix."""
        found = self.index.containing(text)
        for length in range(1, min(len(text), self.index.longest + 1)):
            found |= self.index.starting_with(text[-length:])
        return self.mask_from(found)

    def mask_from(self, bits: int) -> bytes:
        return bits.to_bytes(mask_bytes(self.size), "little")

    def _tokenize_plain(self, text: str) -> list[int]:
        text.encode()  # names a lone surrogate better than the encoders do
        tokens: list[int] = []
        for token in self._encoders.plain(text):
            name = self._special_names.get(token)
            if name and name in text:
                # Unigram models hold their special tokens as ordinary pieces too.
                tokens += self._tokenize_greedily(name.encode())
            elif token >= self.size or not allows(self.valid_mask, token) or token in self.eos_ids:
                tokens += self._tokenize_greedily(self.spec.tokens[token])
            else:
                tokens.append(token)
        return tokens

    def _tokenize_greedily(self, text: bytes) -> list[int]:
        tokens = []
        start = 0
        while start < len(text):
            token = self._spellings.longest_in(text, start)
            if token is None:
                raise ValueError(f"the model has no token for the byte {text[start]:#04x}")
            tokens.append(token)
            start += len(self.tokens[token])
        return tokens

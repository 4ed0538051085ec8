"""The interface of a constraint, and the one that needs no grammar."""

from collections.abc import Iterable
from itertools import takewhile

from vllm_aici.generation.checks import Check
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import Vocabulary


class Constraint:
    """Any text, or EOS. `prefix` holds the healing bytes that are still to come."""

    can_roll_back = True
    # A JSON array of skeletons of the text, to draft from. An empty array still asks for drafts.
    examples = b""

    def __init__(self, vocabulary: Vocabulary, *, prefix: bytes = b"") -> None:
        self.vocabulary = vocabulary
        self.prefix = self._first_prefix = prefix
        self.appended: list[int] = []

    def eos_allowed(self) -> bool:
        """Whether the text so far is a complete match. It computes no mask."""
        return not self.prefix

    def eos_forced(self) -> bool:
        """Whether EOS is allowed, and nothing else is."""
        return False

    def token_allowed(self, token: int) -> bool:
        if token in self.vocabulary.eos_ids:
            return self.eos_allowed()
        return 0 <= token < self.vocabulary.size and self._fits(token)

    def append_token(self, token: int) -> None:
        if not self.token_allowed(token):
            shown = self.vocabulary.tokens_repr([token])
            raise RuntimeError(f"the constraint does not allow token {token}, {shown}")
        if token not in self.vocabulary.eos_ids:
            self._advance(token)
            self.appended.append(token)
            self.prefix = self.prefix[len(self.vocabulary.tokens[token]) :]

    def allow_tokens(self, ts: TokenSet) -> None:
        """Make `ts` the set of allowed tokens, whatever it held."""
        if self.prefix:
            ts.bits[:] = self.vocabulary.tokens_that_may_begin(self.prefix)
        else:
            ts.bits[:] = self.vocabulary.text_mask

    def forced_tokens(self) -> list[int]:
        """The text that must come next, canonically tokenized; never an EOS. It appends nothing.

        A tail that a longer allowed token could cover is left to be sampled.
        """
        return []

    def checks(self) -> list[Check]:
        """What the masks leave to be checked, for one generation."""
        return []

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens, not counting an EOS."""
        del self.appended[len(self.appended) - count :]
        # Each token that the prefix allows spells at least one byte of it.
        opening = self.vocabulary.detokenize(self.appended[: len(self._first_prefix)])
        self.prefix = self._first_prefix[len(opening) :]
        self._retreat(count)

    def _fits(self, token: int) -> bool:
        text = self.vocabulary.tokens[token]
        return bool(text) and (text.startswith(self.prefix) or self.prefix.startswith(text))

    def _advance(self, token: int) -> None:
        pass

    def _retreat(self, count: int) -> None:
        """Undo `count` advances. `appended` is already cut."""


class ChooseConstraint(Constraint):
    """One of `options`, in its own tokenization only. They are plain text unless `special`.

    `options` holds the token lists that still fit, and `ptr` counts the tokens appended. As in
    AICI, `allow_tokens` adds to the set, where other constraints replace it, and an empty list
    gives an EOS.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: Iterable[str | bytes],
        special: bool = False,
        *,
        prefix: bytes = b"",
    ) -> None:
        super().__init__(vocabulary, prefix=prefix)
        texts = check_options(options)
        tokenize = vocabulary.tokenize if special else vocabulary.tokenize_text
        self.options = [tokenize(prefix + text) for text in texts]
        if not self.options:
            self.options = [[*vocabulary.tokenize(prefix), vocabulary.eos_ids[0]]]
        self._all_options = self.options
        self.ptr = 0

    def eos_allowed(self) -> bool:
        return any(len(option) == self.ptr for option in self.options)

    def eos_forced(self) -> bool:
        return all(len(option) == self.ptr for option in self.options)

    def token_allowed(self, token: int) -> bool:
        return self._fits(token) or super().token_allowed(token)

    def append_token(self, token: int) -> None:
        # An option may spell an EOS, which is then one of its tokens like any other.
        if token in self.vocabulary.eos_ids and self._fits(token):
            self._advance(token)
        else:
            super().append_token(token)

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.add_mask(self.vocabulary.mask_of(self._next_tokens()))
        if self.eos_allowed():
            ts.add_mask(self.vocabulary.eos_mask)

    def forced_tokens(self) -> list[int]:
        columns = zip(*(option[self.ptr :] for option in self.options), strict=False)
        shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
        return list(takewhile(lambda token: token not in self.vocabulary.eos_ids, shared))

    def decided_next(self) -> bool:
        """Whether one more token leaves a single option, so that the rest is forced."""
        following = [tuple(option[self.ptr : self.ptr + 1]) for option in self.options]
        return len(set(following)) == len(following)

    def _next_tokens(self) -> set[int]:
        return {option[self.ptr] for option in self.options if len(option) > self.ptr}

    def _fits(self, token: int) -> bool:
        return token in self._next_tokens()

    def _advance(self, token: int) -> None:
        self.options = [o for o in self.options if o[self.ptr : self.ptr + 1] == [token]]
        self.ptr += 1

    def _retreat(self, count: int) -> None:
        self.ptr = len(self.appended)
        self.options = [o for o in self._all_options if o[: self.ptr] == self.appended]


def allowed_by(constraint: Constraint, vocabulary: Vocabulary) -> TokenSet:
    """The constraint's mask. As in AICI, an empty one becomes EOS alone."""
    allowed = TokenSet(vocabulary.size)
    constraint.allow_tokens(allowed)
    if allowed.bits == bytes(len(allowed.bits)):
        allowed.add_mask(vocabulary.eos_mask)
    return allowed


def check_text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return value


def check_options(options: Iterable[str | bytes]) -> list[bytes]:
    if isinstance(options, str | bytes):
        raise TypeError("options must be a list of strings, not one string")
    encoded = [o if isinstance(o, bytes) else check_text("an option", o).encode() for o in options]
    return list(dict.fromkeys(encoded))

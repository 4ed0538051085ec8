"""AICI's `DynamicLexer`."""

import re

from vllm_aici.generation.constraints.base import Constraint
from vllm_aici.generation.matcher import BYTE_MODE, Matcher, escape
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import Vocabulary


class DynamicLexer(Constraint):
    """Free text in which every identifier is one that was added. EOS may only follow one.

    An identifier is `[A-Za-z_][A-Za-z0-9_]*`, with `additional_id_chars` allowed anywhere in it.
    """

    can_roll_back = False  # its state outlasts a generation

    def __init__(self, vocabulary: Vocabulary, additional_id_chars: str = "") -> None:
        super().__init__(vocabulary)
        self._first = "A-Za-z_" + escape(additional_id_chars)
        self._identifier = re.compile(f"[{self._first}][{self._first}0-9]*".encode())
        self._known: set[bytes] = set()
        self._word = b""  # the identifier that the text so far ends in
        self._compiled: Matcher | None = None

    def add(self, identifier: str) -> None:
        """Allow `identifier` from now on, also in the middle of a generation."""
        word = identifier.encode()
        if not self._identifier.fullmatch(word):
            raise RuntimeError(f"{identifier!r} is not an identifier")
        if word not in self._known:
            self._known.add(word)
            self._compiled = None

    def constraint(self) -> Constraint:
        """The lexer itself, as all of its constraints share one state."""
        return self

    def eos_allowed(self) -> bool:
        return self._word in self._known

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.bits[:] = self._matcher().allowed().mask
        if not self.eos_allowed():
            ts.remove_mask(self.vocabulary.eos_mask)

    def _fits(self, token: int) -> bool:
        return self._matcher().accepts(token)

    def _advance(self, token: int) -> None:
        self._matcher().consume(token)
        text = self._word + self.vocabulary.tokens[token]
        ending = (m[0] for m in self._identifier.finditer(text) if m.end() == len(text))
        self._word = next(ending, b"")

    def _matcher(self) -> Matcher:
        if self._compiled is None:
            pattern = f"[^{self._first}]*"
            if self._known:
                word = f"({'|'.join(map(escape, sorted(self._known)))})"
                pattern = f"([^{self._first}]|{word}[^{self._first}0-9])*{word}?"
            grammar = f"{BYTE_MODE}start: /{pattern}/"
            self._compiled = Matcher(self.vocabulary, "identifiers", grammar)
            for token in self.vocabulary.tokenize(self._word, special=False):
                self._compiled.consume(token)
        return self._compiled

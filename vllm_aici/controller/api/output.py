"""The text that a generation has produced so far, and its tokens."""

from bisect import bisect_right

from vllm_aici.controller.api.tokens import Token
from vllm_aici.vocabulary import Vocabulary


class Output:
    """The tokens first spell `lead`, the bytes that `heal` removed. `text` leaves those out."""

    def __init__(self, vocabulary: Vocabulary, lead: bytes) -> None:
        self._vocabulary = vocabulary
        self._lead = lead
        self.owed = lead  # the part of it that no token has spelled yet
        self.text = bytearray()
        self.tokens: list[Token] = []
        self.count = 0  # the tokens that do more than spell the lead
        self._ends: list[int] = []  # of each token in `text`; at most 0 within the lead

    def piece(self, token: Token) -> bytes:
        """What `token` would add to the text."""
        return self._vocabulary.token_bytes(token)[len(self.owed) :]

    def append(self, token: Token) -> None:
        piece = self.piece(token)
        self.count += bool(piece or not self.owed)
        self.owed = self.owed[len(self._vocabulary.token_bytes(token)) :]
        self.text += piece
        self.tokens.append(token)
        self._ends.append(len(self.text) - len(self.owed))

    def tokens_before(self, offset: int) -> int:
        """How many tokens lie wholly before this offset of the text."""
        return bisect_right(self._ends, offset)

    def cut(self, offset: int) -> None:
        """Keep the text before `offset`. A token that it splits is spelled anew."""
        kept = self.tokens_before(offset)
        start = self._ends[kept - 1] if kept else -len(self._lead)
        rest = (self._lead + self.text)[len(self._lead) + start : len(self._lead) + offset]
        tokens = self.tokens[:kept] + self._vocabulary.tokenize(rest, special=False)
        self.owed, self.text, self.tokens, self.count, self._ends = (
            self._lead,
            bytearray(),
            [],
            0,
            [],
        )
        for token in tokens:
            self.append(token)

    def result(self) -> list[Token]:
        """Tokens that spell `text`."""
        if not self._lead:
            return list(self.tokens)
        first = len(self.tokens) - self.count
        if first == len(self.tokens) or (first and self._ends[first - 1] == 0):
            return self.tokens[first:]
        straddling = bytes(self.text[: self._ends[first]])
        return self._vocabulary.tokenize(straddling, special=False) + self.tokens[first + 1 :]

"""`"spell_tokens": true` on `/v1/run`, for a client that shows tokens and has no tokenizer."""

from collections.abc import Iterator

from vllm_aici import wire
from vllm_aici.core.transcript import Transcript


class Speller:
    """Says what each of a run's tokens spells, once."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._spelled: set[int] = set()
        self._prompt: list[int] | None = None

    def ahead_of(self, event: wire.StreamEvent) -> Iterator[wire.Spellings]:
        if not isinstance(event, wire.RunDelta):
            return
        spellings = wire.Spellings()
        tokens: set[int] = set()
        for piece in (piece for fork in event.forks for piece in fork.pieces):
            tokens.update(piece.token_ids, (token for token, _ in piece.top_logprobs))
        if self._prompt is not self._transcript.prompt:  # a controller may replace it
            spellings.prompt = self._prompt = self._transcript.prompt
            tokens.update(self._prompt)
        vocabulary = self._transcript.vocabulary
        for token in tokens - self._spelled:
            if data := vocabulary.token_bytes(token):
                spellings.hex[token] = data.hex()
            else:
                spellings.special[token] = vocabulary.special_name(token)
        self._spelled |= tokens
        if spellings != wire.Spellings():
            yield spellings

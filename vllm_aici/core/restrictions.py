"""A request's own limits on tokens: `allowed_token_ids`, `bad_words` and `min_tokens`.

The engine's sampler applies them. But a sampler returns some token even when none is left, and
never sees forced text, so a run checks them too.
"""

from collections import defaultdict
from functools import reduce
from operator import or_

from vllm_aici.core.sequence import Sequence
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import ReplyOptions
from vllm_aici.vocabulary import Vocabulary


class Restrictions:
    def __init__(self, options: ReplyOptions, vocabulary: Vocabulary, writers: str) -> None:
        """`writers` names what else has a say in the reply."""
        self._options = options
        self._vocabulary = vocabulary
        self._writers = writers
        self._ends = self._bits([*vocabulary.eos_ids, *options.stop_token_ids])
        allowed = options.allowed_token_ids
        self._not_allowed = 0 if allowed is None else ~self._bits(allowed)
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in options.bad_words:
            self._last_tokens[tuple(word[:-1])].append(word[-1])
        self._lengths = {len(start) for start in self._last_tokens}

    @staticmethod
    def are_in(options: ReplyOptions) -> bool:
        return bool(options.min_tokens or options.bad_words) or (
            options.allowed_token_ids is not None
        )

    def forbidden(self, sequence: Sequence, position: int, min_tokens: int) -> dict[str, int]:
        """By option, the tokens that cannot stand at `position`, as bits."""
        count = position - sequence.prompt_kept
        starts = (sequence.tokens(position - n, position) for n in self._lengths if n <= count)
        bad = [last for start in starts for last in self._last_tokens.get(tuple(start), ())]
        return {
            "allowed_token_ids": self._not_allowed,
            "bad_words": self._bits(bad) if bad else 0,
            "min_tokens": self._ends if count < min_tokens else 0,
        }

    def check_mask(self, sequence: Sequence) -> None:
        mask = int.from_bytes(sequence.mask or self._vocabulary.valid_mask, "little")
        forbidden = self.forbidden(sequence, len(sequence), self._options.min_tokens)
        left = ~reduce(or_, forbidden.values())
        if left & mask:
            return
        valid = int.from_bytes(self._vocabulary.valid_mask, "little")
        if left & valid:
            names = [self._writers, *(name for name, bits in forbidden.items() if bits & mask)]
        else:  # the request contradicts itself, whatever the mask
            names = [name for name, bits in forbidden.items() if bits & valid]
        raise ControllerError(f"{' and '.join(names)} together allow no token")

    def check_reply(self, sequence: Sequence, start: int, end: int) -> None:
        # As in vLLM, a format that can go no further ends the reply, whatever `min_tokens` says.
        least = 0 if self._options.format else self._options.min_tokens
        for position, token in enumerate(sequence.tokens(start, end), start):
            for name, bits in self.forbidden(sequence, position, least).items():
                if bits >> token & 1 and position >= sequence.prompt_len:
                    shown = self._vocabulary.token_repr(token)
                    raise ControllerError(f"{self._writers} wrote {shown}, which {name} forbids")
        count = len(sequence) - sequence.prompt_kept
        if sequence.finish_reason == "aici-stop" and count < least:
            raise ControllerError(
                f"{self._writers} ended the reply after {count} tokens, and min_tokens is {least}"
            )

    def _bits(self, tokens: list[int]) -> int:
        known = (token for token in tokens if token < self._vocabulary.size)
        return int.from_bytes(self._vocabulary.mask_of(known), "little")

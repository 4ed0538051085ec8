"""Turns the rows of logits that sequences need into forward passes."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vllm_aici.backends.llamacpp.cache import Cache, Claim, Slot, common_prefix
from vllm_aici.backends.llamacpp.native import Chunk, Llama
from vllm_aici.config import MIB

# Forks need the same row at different times, and a backtrack needs an earlier one again.
RECENT_ROWS_BYTES = 32 * MIB


@dataclass(eq=False, slots=True)
class Query:
    """Asks for the logits after each of `tokens` from the position `next` on."""

    claim: Claim
    tokens: np.ndarray
    next: int
    take: Callable[[int, np.ndarray], None]  # given each position and its row, in order
    computed: int = 0  # positions, since this was last read
    blocked: bool = False  # the cache had no room for it in the latest pass

    @property
    def done(self) -> bool:
        return self.next == len(self.tokens)


class Batcher:
    def __init__(self, llama: Llama) -> None:
        self.cache = Cache(llama)
        self._llama = llama
        self._rows: OrderedDict[tuple[str | None, bytes], np.ndarray] = OrderedDict()
        self._max_rows = max(1, RECENT_ROWS_BYTES // (4 * llama.vocab_size))

    def recall(self, query: Query) -> None:
        """Finish `query` with no pass, if all that it lacks is a recent row."""
        if query.next == len(query.tokens) - 1:
            row = self._rows.get((query.claim.salt, query.tokens.tobytes()))
            if row is not None:
                self._give(query, row)

    def plan(self, queries: list[Query]) -> list[tuple[Query, Slot, Chunk]]:
        """Choose the next pass. `queries` are in the order of their claims' ranks."""
        planned: list[tuple[Query, Slot, Chunk]] = []
        budget, full = self._llama.options.prefill_chunk, False
        for query in queries:
            tokens = query.tokens
            query.blocked = full and not query.claim.slot
            if query.blocked or not (budget or query.claim.slot):
                continue
            source, kept = self.cache.find(query.claim, tokens[: query.next])
            if any(_computes_more_of(other, query, kept) for other, _, _ in planned):
                continue
            if not (slot := self.cache.reserve(query.claim, source, kept, len(tokens))):
                full = query.blocked = True
                continue
            # A slot's first token is free, so that no prefill holds up decoding.
            start = len(slot.tokens)
            end = min(len(tokens), start + 1 + budget)
            budget -= end - start - 1
            chunk = Chunk(slot.id, start, tokens[start:end].tolist(), max(0, end - query.next))
            planned.append((query, slot, chunk))
        return planned

    def run(self, planned: list[tuple[Query, Slot, Chunk]]) -> None:
        rows = self._llama.decode([chunk for _, _, chunk in planned])
        for (query, slot, chunk), own in zip(planned, rows, strict=True):
            slot.tokens = query.tokens[: chunk.position + len(chunk.tokens)]
            query.computed += len(chunk.tokens)
            for row in own:
                if query.next == len(query.tokens) - 1:
                    self._rows[query.claim.salt, query.tokens.tobytes()] = row = row.copy()
                self._give(query, row)
        while len(self._rows) > max(self._max_rows, len(planned)):
            self._rows.popitem(last=False)

    @staticmethod
    def _give(query: Query, row: np.ndarray) -> None:
        query.take(query.next, row)
        query.next += 1


def _computes_more_of(other: Query, query: Query, kept: int) -> bool:
    """Whether `query` would do better to wait for `other`, and share what that computes."""
    if other.claim.salt != query.claim.salt or len(other.tokens) <= kept:
        return False
    if other.tokens[kept] != query.tokens[kept]:
        return False
    shared = common_prefix(other.tokens, query.tokens)
    same_row = shared == len(other.tokens) == len(query.tokens) == query.next + 1
    return same_row or min(shared, query.next) > kept

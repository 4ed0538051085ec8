"""Decides what llama.cpp's cache holds.

A slot is found by the tokens in it, whoever put them there. So a fork, a backtrack and a repeated
prompt are one case: take the longest prefix that some slot has, and compute the rest. A slot keeps
its tokens after its owner has gone, until the room is needed.

When the cache is full, earlier claims take room from later ones, which wait. The earliest always
fits, since no sequence is longer than the cache.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from vllm_aici.backends.llamacpp.native import Llama

_EMPTY = np.empty(0, np.int32)


@dataclass(eq=False)
class Claim:
    """The right to a slot, while one is to be had."""

    rank: tuple[int, ...]  # the lowest goes first
    salt: str | None
    slot: "Slot | None" = None


@dataclass(eq=False)
class Slot:
    id: int
    tokens: np.ndarray = field(default_factory=_EMPTY.copy)  # those computed
    # Our own numbers for the cells of those and of the tokens to come. Slots may share a cell.
    cells: np.ndarray = field(default_factory=_EMPTY.copy)
    salt: str | None = None
    owner: Claim | None = None
    released_at: int = 0


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


class Cache:
    def __init__(self, llama: Llama) -> None:
        self.slots = [Slot(i) for i in range(llama.options.parallel)]
        self._llama = llama
        self._users = np.zeros(llama.options.ctx_size, np.int16)  # of each cell
        self._clock = itertools.count(1)

    @property
    def usage(self) -> float:
        """The share of the cells that have an owner."""
        owned = [slot.cells for slot in self.slots if slot.owner]
        return len(np.unique(np.concatenate([_EMPTY, *owned]))) / len(self._users)

    def find(self, claim: Claim, tokens: np.ndarray) -> tuple[Slot | None, int]:
        """The slot that has most of `tokens` ready, and how many."""
        best, most = claim.slot, self._reusable(claim.slot, tokens) if claim.slot else 0
        for slot in self.slots if most < len(tokens) else ():
            may_do_better = slot.salt == claim.salt and len(slot.tokens) > most
            if may_do_better and (length := self._reusable(slot, tokens)) > most:
                best, most = slot, length
        return best, most

    def reserve(self, claim: Claim, source: Slot | None, kept: int, length: int) -> Slot | None:
        """A slot with the first `kept` tokens of `source`, and room for `length` in all."""
        slot, victims = claim.slot, []
        if not slot or slot is not source or kept < len(slot.tokens) or self._lacks(slot, length):
            victims = self._victims(claim)
            if not (slot or victims) or not self._could_fit(claim, victims, source, kept, length):
                return None
            slot = slot or victims.pop(0)
            self._assign(slot, claim, source, kept)
        while self._lacks(slot, length):
            if not victims:
                return None
            self._evict(victims.pop(0))
        cells = (self._users == 0).nonzero()[0][: max(0, length - len(slot.cells))]
        self._users[cells] = 1
        slot.cells = np.concatenate([slot.cells, cells])
        return slot

    def release(self, claim: Claim) -> None:
        if slot := claim.slot:
            self._cut(slot, len(slot.tokens))
            slot.owner = claim.slot = None
            slot.released_at = next(self._clock)

    def clear(self) -> None:
        for slot in self.slots:
            self._llama.truncate(slot.id, 0)
            self._evict(slot)

    def _reusable(self, slot: Slot, tokens: np.ndarray) -> int:
        length = common_prefix(slot.tokens, tokens)
        return length if self._llama.can_resume(slot.id, len(slot.tokens), length) else 0

    def _lacks(self, slot: Slot, length: int) -> bool:
        return length - len(slot.cells) > len(self._users) - np.count_nonzero(self._users)

    def _victims(self, claim: Claim) -> list[Slot]:
        """The slots that `claim` may take, in the order that harms least."""
        idle = sorted((s for s in self.slots if not s.owner), key=lambda s: s.released_at)
        later = {s.owner.rank: s for s in self.slots if s.owner and s.owner.rank > claim.rank}
        return idle + [later[rank] for rank in sorted(later, reverse=True)]

    def _could_fit(
        self, claim: Claim, victims: list[Slot], source: Slot | None, kept: int, length: int
    ) -> bool:
        taken = np.zeros(len(self._users), bool)
        for slot in set(self.slots).difference(victims, [claim.slot]):
            taken[slot.cells] = True
        if source:
            taken[source.cells[:kept]] = True
        return length - kept <= len(taken) - np.count_nonzero(taken)

    def _assign(self, slot: Slot, claim: Claim, source: Slot | None, kept: int) -> None:
        if slot.owner:
            slot.owner.slot = None
        slot.owner, slot.salt, claim.slot = claim, claim.salt, slot
        self._cut(slot, kept if slot is source else 0)
        if source and kept and slot is not source:
            self._llama.copy(source.id, slot.id, kept)
            slot.tokens, slot.cells = source.tokens[:kept], source.cells[:kept]
            self._users[slot.cells] += 1

    def _evict(self, slot: Slot) -> None:
        if slot.owner:
            self.release(slot.owner)
        self._cut(slot, 0)
        slot.released_at = 0

    def _cut(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens) and not self._llama.truncate(slot.id, length):
            self._llama.truncate(slot.id, length := 0)
        self._users[slot.cells[length:]] -= 1
        slot.tokens, slot.cells = slot.tokens[:length], slot.cells[:length]

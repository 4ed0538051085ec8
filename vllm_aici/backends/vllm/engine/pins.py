"""Pins keep a segment's KV blocks for its successors.

A successor gets a pin's blocks as if they were a prefix cache hit. Unlike a real hit, a pin may
end inside a block; vLLM then copies that block before anything writes to it.

A pin is only an optimisation. It gives way to any request that needs memory, and its holders
then fall back on the prefix cache.

Where one segment follows another, the references to the blocks pass from the first to the pin and
on to the second. Counting them up and down would take a millisecond at 32k tokens.
"""

from array import array
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from vllm.utils.math_utils import cdiv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request, RequestStatus

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.scheduler import Scheduler


@dataclass(eq=False)
class Pin:
    request: Request  # for its tokens and block hashes
    blocks: "list[KVCacheBlock]" = field(default_factory=list)
    num_tokens: int = 0  # positions that `blocks` hold
    holders: int = 1

    def shared_with(self, tokens: "array[int]") -> int:
        """The length of the prefix that `tokens` have in common with the request's."""
        length = min(len(tokens), self.request.num_tokens)
        ours = np.frombuffer(self.request._all_token_ids, np.int32, length)
        differs = ours != np.frombuffer(tokens, np.int32, length)
        return int(differs.argmax()) if differs.any() else length

    def covers(self, tokens: "array[int]") -> int:
        return min(self.num_tokens, self.shared_with(tokens))


class Pins:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._manager = manager = scheduler.kv_cache_manager
        groups = manager.coordinator.single_type_managers
        # Other caches forget or overwrite old positions, and a drafter's KV at one position
        # depends on the token after it.
        self.enabled = (
            manager.enable_caching
            and [type(group) for group in groups] == [FullAttentionManager]
            and not scheduler.num_lookahead_tokens
            and not scheduler.num_hash_lookahead_tokens
        )
        self._block_size = scheduler.block_size
        self._held: dict[Pin, None] = {}  # those with blocks, oldest first
        self._hit: KVCacheBlocks | None = None  # the latest made from a pin
        if self.enabled:
            self._allocate = manager.allocate_slots
            manager.allocate_slots = self._allocate_or_drop

    def take(self, request: Request, ending: bool = False) -> Pin:
        """Pin what `request` has computed, or will have once the steps in flight end.

        A request that is `ending` gives up its blocks, and must be finished before vLLM runs.
        Never call this inside `schedule`: a block that is the target of one copy cannot be the
        source of another in the same step.
        """
        if not self.enabled or request.status != RequestStatus.RUNNING:
            return Pin(request)
        manager = self._manager
        num_tokens = min(request.num_computed_tokens, request.num_tokens)
        # vLLM would do this once a step in flight returns, but drops the output of a finished
        # request. The successor counts full blocks as cached already.
        manager.cache_blocks(request, num_tokens)
        count = cdiv(num_tokens, self._block_size)
        if ending:
            blocks = manager.pop_blocks_for_free(request)
            self._free(blocks[count:])
            del blocks[count:]
        else:
            blocks = manager.get_blocks(request.request_id).blocks[0][:count]
            manager.block_pool.touch(blocks)
        pin = Pin(request, blocks, num_tokens)
        self._held[pin] = None
        return pin

    def share(self, pin: Pin | None) -> Pin | None:
        if pin:
            pin.holders += 1
        return pin

    def release(self, pin: Pin | None) -> None:
        if pin:
            pin.holders -= 1
            if not pin.holders:
                self._drop(pin)

    def drop_all(self) -> None:
        for pin in list(self._held):
            self._drop(pin)

    def as_cache_hit(self, pin: Pin, num_tokens: int) -> "KVCacheBlocks":
        blocks = pin.blocks[: cdiv(num_tokens, self._block_size)]
        self._hit = self._manager.create_kv_cache_blocks((blocks,))
        return self._hit

    def _drop(self, pin: Pin) -> None:
        self._held.pop(pin, None)
        self._free(pin.blocks)
        pin.blocks, pin.num_tokens = [], 0

    def _free(self, blocks: "list[KVCacheBlock]") -> None:
        # Last block first, as vLLM frees them, so that a prefix outlives its continuations.
        self._manager.block_pool.free_blocks(reversed(blocks))

    def _allocate_or_drop(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """`allocate_slots`, which drops pins rather than let vLLM preempt or stall."""
        own = getattr(request, "pin", None)
        allocate = self._allocate
        hit = self._hit
        if own and kwargs.get("new_computed_blocks") is hit and hit is not None:
            allocate = partial(self._allocate_on_pin, own, hit.blocks[0])
        while (blocks := allocate(request, *args, **kwargs)) is None and self._held:
            victim = next((pin for pin in self._held if pin is not own), None)
            if victim is None:
                # The arguments name this pin's blocks, so the request must be looked up again.
                self.drop_all()
                break
            self._drop(victim)
        return blocks

    def _allocate_on_pin(
        self, pin: Pin, hit: "list[KVCacheBlock]", *args: Any, **kwargs: Any
    ) -> Any:
        """`allocate_slots`, less two walks over the blocks of the hit."""
        pool, (group,) = self._manager.block_pool, self._manager.coordinator.single_type_managers
        touch = pool.touch

        def hand_over(blocks: "list[KVCacheBlock]") -> None:
            if blocks is hit and pin.holders == 1:
                del pin.blocks[: len(hit)]
                self._drop(pin)
            else:
                touch(blocks)

        pool.touch = hand_over
        group._get_num_evictable_blocks = lambda blocks: 0  # no pinned block is in the free list
        try:
            return self._allocate(*args, **kwargs)
        finally:
            del pool.touch, group._get_num_evictable_blocks

"""Pins keep a segment's KV blocks for its successors.

A successor gets a pin's blocks as if they were a prefix cache hit. Unlike a real hit, a pin may
end inside a block; vLLM then copies that block before anything writes to it.

A recurrent layer has one state, for the last position that was computed. So there a successor can
go on only from the pin's very end, and otherwise from a state that `SavedStates` had vLLM keep.

A pin is only an optimisation. It gives way to any request that needs memory, and its holders
then fall back on the prefix cache.

Where one segment follows another, the references to the blocks pass from the first to the pin and
on to the second. Counting them up and down is a walk over every block of the context, twice.
"""

from array import array
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from vllm.utils.math_utils import cdiv
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request, RequestStatus

from vllm_aici.backends.vllm.compat import awaits_this_step
from vllm_aici.backends.vllm.engine.trails import Trails
from vllm_aici.backends.vllm.transfer import follows_every_request

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.scheduler import Scheduler

# Each position has a slot of its own in these. Other caches overwrite or merge old positions.
_WINDOWED = {SlidingWindowManager, ChunkedLocalAttentionManager}
POSITIONAL = {FullAttentionManager, *_WINDOWED}


def resumes_anywhere(scheduler: "Scheduler") -> bool:
    """Whether a request can be given more text at whatever position it has reached."""
    config = scheduler.vllm_config
    return not (
        follows_every_request(config)
        or config.cache_config.use_replayssm  # it keeps part of a state outside the blocks
        or getattr(scheduler, "prefill_chunk_alignment", 1) > 1
    )


@dataclass(eq=False)
class Pin:
    request: Request  # for its tokens and block hashes
    # For each KV cache group. Where a window has moved on, a table begins with null blocks.
    tables: "tuple[list[KVCacheBlock], ...]" = ()
    num_tokens: int = 0  # positions that the tables reach
    holders: int = 1

    def __post_init__(self) -> None:
        #: The positions that the model has read, whether or not they are still held.
        self.num_seen = max(self.request.num_computed_tokens, getattr(self.request, "num_seen", 0))

    def shared_with(self, tokens: "array[int]") -> int:
        """The length of the prefix that `tokens` have in common with the request's."""
        length = min(len(tokens), self.request.num_tokens)
        ours = np.frombuffer(self.request._all_token_ids, np.int32, length)
        differs = ours != np.frombuffer(tokens, np.int32, length)
        return int(differs.argmax()) if differs.any() else length


class Pins:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._manager = manager = scheduler.kv_cache_manager
        self._groups = groups = manager.coordinator.single_type_managers
        kinds = {type(group) for group in groups}
        self.all_full = kinds == {FullAttentionManager}
        self.recurrent = MambaManager in kinds
        self.enabled = (
            manager.enable_caching
            and kinds <= {*POSITIONAL, MambaManager}
            and all(group.prefix_cacheable(group.manager_config) for group in groups)
            # Such a connector reads a finished request's blocks, and decides when they are freed.
            and not follows_every_request(scheduler.vllm_config)
            and (not self.recurrent or resumes_anywhere(scheduler))
        )
        self._scheduler = scheduler
        self._held: dict[Pin, None] = {}  # those with blocks, oldest first
        self._hit: KVCacheBlocks | None = None  # the latest made from a pin
        has_trails = self.enabled and kinds & _WINDOWED and not self.recurrent
        self.trails = Trails(scheduler) if has_trails else None
        if self.enabled:
            self._allocate = manager.allocate_slots
            manager.allocate_slots = self._allocate_or_drop

    def take(self, request: Request, ending: bool = False) -> Pin:
        """Pin what `request` has computed, or will have once the steps in flight end.

        A request that is `ending` gives up its blocks, and must be finished before vLLM runs.
        Never call this inside `schedule`: a block that is the target of one copy cannot be the
        source of another in the same step.
        """
        # A request that is not running has blocks only if a connector has filled them.
        has_blocks = request.status in (RequestStatus.RUNNING, RequestStatus.WAITING)
        if not (self.enabled and has_blocks and request.num_computed_tokens):
            return Pin(request)
        manager = self._manager
        num_tokens = min(request.num_computed_tokens, request.num_tokens)
        if self.recurrent and (request.had_drafts or not ending):
            return Pin(request)
        # vLLM would do this once a step in flight returns, but drops the output of a finished
        # request. The successor counts full blocks as cached already.
        manager.cache_blocks(request, num_tokens)
        if self.recurrent and num_tokens < request.num_computed_tokens:
            return Pin(request)  # its state has read a token that is still in flight
        blocks = manager.get_blocks(request.request_id).blocks
        tables = self._cut(blocks, num_tokens)
        if ending:
            manager.pop_blocks_for_free(request)
        for table, whole in zip(tables, blocks, strict=True):
            if ending:
                self._free(whole[len(table) :], request)
            else:
                manager.block_pool.touch(table)
        pin = Pin(request, tables, num_tokens)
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

    def usable(self, pin: Pin, num_shared: int, limit: int) -> int:
        """Where a successor with `num_shared` of the pin's tokens can go on, at most `limit`."""
        if self.recurrent:
            num_tokens = pin.num_tokens if pin.num_tokens <= min(num_shared, limit) else 0
        else:
            # A drafter's KV at one position depends on the tokens after it.
            drafted = num_shared - self._scheduler.num_hash_lookahead_tokens
            num_tokens = max(0, min(pin.num_tokens, drafted, limit))
        if num_tokens and not self.all_full:
            for group, table in zip(self._groups, pin.tables, strict=True):
                first = group.get_num_skipped_tokens(num_tokens) // group.block_size
                if first * group.block_size < num_tokens and table[first].is_null:
                    return 0
        return num_tokens

    def as_cache_hit(self, pin: Pin, num_tokens: int) -> "KVCacheBlocks":
        self._hit = self._manager.create_kv_cache_blocks(self._cut(pin.tables, num_tokens))
        return self._hit

    def _cut(self, tables: Any, num_tokens: int) -> "tuple[list[KVCacheBlock], ...]":
        pairs = zip(self._groups, tables, strict=True)
        return tuple(table[: cdiv(num_tokens, group.block_size)] for group, table in pairs)

    def _drop(self, pin: Pin) -> None:
        self._held.pop(pin, None)
        for table in pin.tables:
            self._free(table, pin.request)
        pin.tables, pin.num_tokens = (), 0

    def _free(self, blocks: "list[KVCacheBlock]", request: Request) -> None:
        # Last block first, as vLLM frees them, so that a prefix outlives its continuations. Where
        # a connector could overwrite them at once, this waits for the request's steps in flight.
        self._scheduler._free_cow_retained_blocks(blocks[::-1], request.last_sched_seq)

    def _allocate_or_drop(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """`allocate_slots`, which drops pins and trails rather than let vLLM preempt or stall."""
        own = getattr(request, "pin", None)
        allocate = self._allocate
        if own and own.tables and request.status != RequestStatus.RUNNING:
            allocate = partial(self._allocate_successor, own)
        while (blocks := allocate(request, *args, **kwargs)) is None:
            hit = kwargs.get("new_computed_blocks")
            if hit and awaits_this_step(self._manager, hit, kwargs["num_new_computed_tokens"]):
                break  # memory is not what it lacks
            if victim := next((pin for pin in self._held if pin is not own), None):
                self._drop(victim)
            elif not (self.trails and self.trails.drop_one()):
                # The arguments may name its own pin's blocks, so it must be looked up again.
                self.drop_all()
                break
        return blocks

    def _allocate_successor(self, pin: Pin, segment: Any, *args: Any, **kwargs: Any) -> Any:
        """`allocate_slots`, which takes over the references of a pin that has no other holder."""
        pool, hit = self._manager.block_pool, kwargs["new_computed_blocks"]
        touch, handed_over = pool.touch, []

        def hand_over(blocks: "list[KVCacheBlock]") -> None:
            # vLLM passes on a whole table of the hit, unless a window has cut it.
            pairs = zip(pin.tables, hit.blocks, strict=True)
            table = next((table for table, given in pairs if given is blocks), None)
            if table is not None and pin.holders == 1:
                handed_over.append((table, len(blocks)))
            else:
                touch(blocks)

        if on_pin := hit is self._hit:
            pool.touch = hand_over
        try:
            blocks = self._allocate(segment, *args, **kwargs)
        finally:
            if on_pin:
                del pool.touch
        if blocks is not None and self.trails:
            self.trails.inherit(segment, pin.tables, min(pin.num_tokens, segment.num_shared))
        for table, count in handed_over:
            del table[:count]
        if handed_over:
            self._drop(pin)
        return blocks

"""A trail is what a segment keeps behind an attention window, for a backtrack to return to.

vLLM frees a block as soon as it has left the window of a sliding or chunked layer. A segment holds
on to those that a backtrack may need: from the last token that its controller has settled, which a
live `Label` keeps in place. Like a pin, a trail gives way to any request that needs memory.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.scheduler import Scheduler

# `heal` and a cut stop go back a little further, and an edit computes its last position again.
MARGIN = 8


class Trails:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        coordinator = scheduler.kv_cache_manager.coordinator
        self._groups = coordinator.single_type_managers
        self._remove_skipped = coordinator.remove_skipped_blocks
        coordinator.remove_skipped_blocks = self._remove_settled

    def inherit(
        self, segment: Request, tables: "Sequence[list[KVCacheBlock]]", num_valid: int
    ) -> None:
        """Give a new segment its predecessor's trail. vLLM has given it only the window."""
        if (kept_from := _kept_from(segment)) is None:
            return
        for group, theirs in zip(self._groups, tables, strict=True):
            ours = group.req_to_blocks[segment.request_id]
            start = end = group.get_num_skipped_tokens(kept_from) // group.block_size
            while end < len(ours) and ours[end].is_null:
                end += 1
            # vLLM frees backwards up to the first gap, so a trail must reach the window.
            if end * group.block_size <= num_valid:
                ours[start:end] = theirs[start:end]
                self._pool.touch(ours[start:end])

    def drop_one(self) -> bool:
        """Free the newest run's trail, for as long as its segment lasts. False if none is left."""
        for request in reversed(self._scheduler.running):
            if _kept_from(request) is not None:
                request.keeps_trail = False
                processed = request.num_computed_tokens - request.num_in_flight_tokens
                self._remove_skipped(request.request_id, max(0, processed))
                return True
        return False

    def _remove_settled(self, request_id: str, processed: int, *args: Any, **kwargs: Any) -> None:
        if (kept_from := _kept_from(self._scheduler.requests[request_id])) is not None:
            processed = min(processed, kept_from)
        self._remove_skipped(request_id, processed, *args, **kwargs)


def _kept_from(request: Request) -> int | None:
    """The earliest position from which the request's successor may have to go on."""
    if getattr(request, "keeps_trail", False):
        return max(0, request.sequence.settled - MARGIN)
    return None

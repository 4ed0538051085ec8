"""Has vLLM save a recurrent model's state wherever a backtrack may have to resume.

Recurrent state cannot be cut back, so a backtrack starts from an earlier state in the prefix cache.
vLLM saves one at the end of a prompt, and one at the request's `shared_prefix_boundary`, where it
also ends a prefill chunk (in `_mamba_block_aligned_split`). We move that boundary along, to the end
of each block that the controller may yet remove. A backtrack then computes less than a block again.
"""

from typing import TYPE_CHECKING

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.trails import MARGIN

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class SavedStates:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        manager = scheduler.kv_cache_manager
        groups = manager.coordinator.single_type_managers if manager.enable_caching else ()
        self._group = next((group for group in groups if isinstance(group, MambaManager)), None)

    def on_admitted(self, segment: Segment, num_cached: int, junction: int) -> int:
        """Return the segment's first boundary. `junction` is where vLLM would have put it."""
        segment.junction = junction
        return self._next_boundary(segment, num_cached) if self._group else junction

    def before_step(self) -> None:
        if group := self._group:
            for segment in self._scheduler.running:
                if isinstance(segment, Segment):
                    saved = group.num_cached_block.get(segment.request_id, 0) * group.block_size
                    segment.shared_prefix_boundary = self._next_boundary(segment, saved)

    def after_step(self, output: SchedulerOutput) -> None:
        for request_id in output.scheduled_spec_decode_tokens if self._group else ():
            if isinstance(segment := self._scheduler.requests[request_id], Segment):
                segment.had_drafts = True

    def _next_boundary(self, segment: Segment, after: int) -> int:
        if segment.sequence is None:
            return segment.junction
        size, settled = self._scheduler.block_size, segment.sequence.settled
        boundary = max(after // size + 1, (settled - MARGIN) // size) * size
        # vLLM saves the prompt's last state by itself, and on a GPU needs no extra pass for that.
        reusable = segment.num_prompt_tokens - max(1, self._scheduler.num_hash_lookahead_tokens)
        if settled >= segment.num_prompt_tokens and boundary == reusable // size * size:
            boundary += size
        # Other requests share the prompt up to the junction, and have yet to find a state there.
        return min(boundary, segment.junction) if segment.junction > after else boundary

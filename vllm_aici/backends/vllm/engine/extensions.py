"""An edit that undoes nothing computed extends the running segment, which keeps its blocks.

The model runner takes no tokens for a request that it knows. So it is given the request anew, with
the same id and blocks, as vLLM does after streamed input.

Forced text that a controller foresees can even follow a token that is still in flight. The runner
fills that one in. The segment's later draws count once the sequence turns out to have that text.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request, RequestStatus
from vllm.v1.token_buffer import TokenBuffer

from vllm_aici import protocol as p
from vllm_aici.backends.vllm.engine.pins import POSITIONAL, resumes_anywhere
from vllm_aici.backends.vllm.engine.segments import Segment, num_prompt_tokens
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.worker.messages import Reload

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# A sequence whose controller has been wrong this many more times than right is no longer believed.
MAX_WRONG_FORESIGHTS = 2


class Extensions:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        manager, config = scheduler.kv_cache_manager, scheduler.vllm_config
        kinds = {type(group) for group in manager.coordinator.single_type_managers}
        self._enabled = kinds <= {*POSITIONAL, MambaManager} and resumes_anywhere(scheduler)
        self._caches_states = MambaManager in kinds and manager.enable_caching
        # An earlier stage of a pipeline learns of a token some steps later.
        self._has_stages = config.parallel_config.pipeline_parallel_size > 1
        self.room = 0  # the tokens that the coming step has to spare

    def begin_step(self) -> None:
        """vLLM serves running requests in order, so extensions must leave each its one token."""
        self.room = self._scheduler.max_num_scheduled_tokens - len(self._scheduler.running)

    def may_extend(self, state: SequenceState) -> bool:
        """Whether the sequence still has all that its outdated segment has computed."""
        segment, context = state.segment, state.sequence.context
        if segment is None or not self._could_draw(state, segment):
            return False
        tokens, computed = segment._all_token_ids, segment.num_computed_tokens
        # The last position has yet to be computed, for its logits.
        if not segment.num_prompt_tokens <= computed <= min(len(tokens), len(context) - 1):
            return False
        return tokens.tobytes().startswith(context[:computed])

    def extend(self, state: SequenceState) -> bool:
        """Make an outdated segment continue its sequence again, if that is possible."""
        if self.confirm(state):
            return True
        segment, context = state.segment, state.sequence.context
        if segment is None or not self.may_extend(state):
            return False
        tokens, computed = segment._all_token_ids, segment.num_computed_tokens
        if not self._take_room(len(context) - computed - 1):
            return False
        _drop_draws_in_flight(segment)
        del tokens[computed:], segment._output_token_ids[computed - segment.num_prompt_tokens :]
        del segment.block_hashes[computed // self._scheduler.hash_block_size :]
        segment.append_output_token_ids(context[computed:])
        state.edits, segment.needs_reload, segment.has_foreseen = state.sequence.edits, True, False
        return True

    def confirm(self, state: SequenceState) -> bool:
        """Let a segment's draws count again if its sequence has the text that was foreseen."""
        segment = state.segment
        if not (segment and segment.has_foreseen and self._could_draw(state, segment)):
            return False
        if segment._all_token_ids.tobytes() != state.sequence.context.tobytes():
            return False
        state.edits, segment.has_foreseen = state.sequence.edits, False
        state.wrong_foresights = max(state.wrong_foresights - 2, -MAX_WRONG_FORESIGHTS)
        return True

    def foreseeable(self, state: SequenceState) -> list[int]:
        """The forced text that the segment could take after the last draw that is asked for."""
        text, segment = state.sequence.then, state.segment
        if not text or type(state.sequence.call) is not p.Sample or state.prefills:
            return []
        if segment is None or not (state.current and self._could_draw(state, segment)):
            return []
        is_believed = state.wrong_foresights < MAX_WRONG_FORESIGHTS and not state.backoff.slow
        return text if is_believed and not self._has_stages else []

    def foresee(self, state: SequenceState) -> bool:
        """If the last draw that is asked for is in flight, add the text that is to follow it."""
        segment = state.segment
        if not (segment and segment.num_output_placeholders == 1):
            return False
        text = self.foreseeable(state)
        progress = text and state.progress
        if not progress or progress.wanted or progress.room <= len(text):
            return False
        # vLLM ends a pass where it caches a recurrent state, but only among tokens that it has.
        size = self._scheduler.hash_block_size
        if self._caches_states and segment.num_tokens % size + 1 + len(text) >= size:
            return False
        if not self._take_room(len(text)):
            return False
        segment.foreseen, segment.needs_reload = text, True
        segment.num_output_placeholders += len(text)
        return True

    def on_draw(self, state: SequenceState, segment: Segment) -> None:
        """The token that the foreseen text follows has come, and `core` has had it."""
        segment.num_output_placeholders -= len(segment.foreseen)
        segment.append_output_token_ids(segment.foreseen)
        segment.foreseen, segment.has_foreseen = [], True
        state.wrong_foresights += 1  # until `confirm` finds otherwise
        state.outdate()

    def on_preempted(self, segment: Segment) -> None:
        segment.needs_reload = False
        if segment.foreseen:  # the draws in flight would arrive without the text between them
            segment.foreseen, segment.drop_stale_output = [], True

    def reloads(self, scheduled: Iterable[Request]) -> list[Reload]:
        """Call it once the step's blocks are allocated, and before its tokens count as computed."""
        return [self._reload(r) for r in scheduled if isinstance(r, Segment) and r.needs_reload]

    def _reload(self, segment: Segment) -> Reload:
        segment.needs_reload, segment.sent = False, None
        scheduler, tokens = self._scheduler, TokenBuffer(segment._all_token_ids)
        if foreseen := segment.foreseen:
            tokens.extend([foreseen[0], *foreseen])
        blocks = scheduler.kv_cache_manager.get_blocks(segment.request_id).get_block_ids()
        reload = Reload.from_request(segment, blocks, tokens, scheduler.model_uses_mrope)
        reload.awaits_token = bool(foreseen)
        return reload

    def _take_room(self, num_tokens: int) -> bool:
        if fits := num_tokens <= self.room:
            self.room -= num_tokens
        return fits

    def _could_draw(self, state: SequenceState, segment: Segment) -> bool:
        """Whether the segment draws just as a new one would."""
        sequence = state.sequence
        return (
            segment.status == RequestStatus.RUNNING
            and segment.sampling is sequence.sampling
            and segment.seed == sequence.seed
            and segment.num_prompt_tokens == num_prompt_tokens(sequence)
            and not (state.followers or segment.foreseen)
            and self._enabled
            and not self._scheduler.num_spec_tokens  # how much is computed depends on the drafts
        )


def _drop_draws_in_flight(segment: Segment) -> None:
    """As vLLM does for a request that it preempts and resumes in one step."""
    segment.num_stale_output_tokens = segment.num_in_flight_tokens
    segment.drop_stale_output = True
    segment.num_output_placeholders = segment.num_output_placeholder_steps = 0

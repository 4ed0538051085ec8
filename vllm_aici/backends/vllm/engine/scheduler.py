"""The overrides that attach a `Driver` to whichever scheduler vLLM chose."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from heapq import merge
from operator import attrgetter
from typing import Any

import numpy as np
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_aici.backends.vllm.compat import append_outputs
from vllm_aici.backends.vllm.engine.carriers import is_carrier
from vllm_aici.backends.vllm.engine.decoding.instructions import rows_by_request
from vllm_aici.backends.vllm.engine.driver import Driver
from vllm_aici.backends.vllm.engine.saved_states import SavedStates
from vllm_aici.backends.vllm.engine.segments import SEGMENT_CLIENT, Segment
from vllm_aici.backends.vllm.worker.messages import Reload, StepInput
from vllm_aici.core.context import Context
from vllm_aici.sandbox.base import Pool


class AiciScheduler(Scheduler):
    adaptive_long_prefill_threshold: bool

    def __init__(
        self,
        context: Context,
        open_pool: Callable[[Callable[[], None]], Pool],
        wake_engine: Callable[[], None],
        send: Callable[[int, EngineCoreOutputs], None] | None,
        take_drafts: Callable[[], DraftTokenIds | None],
        **kwargs: Any,
    ) -> None:
        """`send`, where the engine has one, gives a client outputs in the middle of a step."""
        super().__init__(**kwargs)
        self._send = send
        self._wake_engine = wake_engine
        self._woken = False
        self._reloads: list[Reload] = []  # of the step that is being scheduled
        # Once a drain has ended the model may be asleep, so an answer to `ask` has to wait.
        self._drained = False
        self.before_schedule: Callable[[], None] = lambda: None  # for the engine to set
        self._saved_states = SavedStates(self)
        self.aici = Driver(self, context, open_pool(self._wake), self._wake, take_drafts)

    @classmethod
    def on_top_of(cls, base: type[Scheduler]) -> "type[AiciScheduler]":
        return cls if base is Scheduler else type(f"Aici{base.__name__}", (cls, base), {})

    def add_request(self, request: Request) -> None:
        if is_carrier(request):
            self.aici.add_request(request)
        else:
            super().add_request(request)

    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        ids = None if request_ids is None else set(request_ids)
        carriers = self.aici.abort(list(self.aici.carriers) if ids is None else ids)
        for carrier in carriers:
            carrier.status = finished_status
        return carriers + super().finish_requests(ids, finished_status)

    def should_schedule(self) -> bool:
        return super().should_schedule() and not self.aici.should_wait

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self.before_schedule()
        # A frozen engine reads nothing from controllers, so the wake-up must outlast the pause.
        self._woken &= self._frozen
        if not self.aici.carriers:
            output = super().schedule(throttle_prefills)
        else:
            if not self._frozen:
                self.aici.submit_arrivals()
                self.aici.host.prepare(admit=self.pause_state == PauseState.UNPAUSED)
                self._send_last_outputs()
            if self.pause_state == PauseState.PAUSED_NEW:
                self._let_segments_drain()
            self._saved_states.before_step()
            with self._room_for_edits():
                output = super().schedule(throttle_prefills)
            self._saved_states.after_step(output)
            self._keep_arrival_order(output)
            output.scheduled_new_reqs += self._reloads
            self._reloads = []
        self.aici.on_scheduled(output)
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        theirs = super().get_grammar_bitmask(scheduler_output)
        masks, draft_masks, guesses, instructed = self.aici.masks(scheduler_output)
        # A loop with steps in flight may hold outputs here that have to go first.
        if self.vllm_config.max_concurrent_batches == 1:
            self._send_last_outputs()
        if not (masks or instructed or draft_masks or guesses):
            return theirs
        ours = self._add_masks(theirs, masks) if masks else theirs
        ours = ours or GrammarOutput([], np.zeros((0, 0), np.int32))
        changes = {request_id: new for request_id, new in instructed.items() if new}
        masked, bitmask = ours.structured_output_request_ids, ours.grammar_bitmask
        return StepInput(masked, bitmask, list(instructed), changes, draft_masks, guesses)

    def _add_masks(
        self, theirs: GrammarOutput | None, masks: dict[str, list[bytes | None]]
    ) -> GrammarOutput:
        anything = self.aici.context.vocabulary.valid_mask
        rows = [mask or anything for own in masks.values() for mask in own]
        bitmask = np.frombuffer(bytearray().join(rows), np.int32).reshape(len(rows), -1)
        if theirs is None:
            return GrammarOutput(list(masks), bitmask)
        return GrammarOutput(
            [*theirs.structured_output_request_ids, *masks],
            np.concatenate([theirs.grammar_bitmask, bitmask]),
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        sequences = self.aici.sequences
        sequences.drafts.take_back(scheduler_output, model_runner_output, sequences.by_segment)
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        ours = by_client.pop(SEGMENT_CLIENT, None)
        if scheduler_output.total_num_scheduled_tokens:
            rows = rows_by_request(model_runner_output.prompt_token_id_logprobs_dict)
            self.aici.on_outputs(ours.outputs if ours else [], rows)
        if ours or self.aici.carriers:
            # A run ends between two steps' statistics. If they went to different API processes,
            # the older could be recorded last, and an idle engine's gauges would keep it.
            for outputs in filter(None, [ours, *by_client.values()]):
                if stats := outputs.scheduler_stats:
                    outputs.scheduler_stats = None
                    by_client.setdefault(0, EngineCoreOutputs()).scheduler_stats = stats
        return _sort_by_client(self.aici.take_outputs(), by_client)

    def get_num_unfinished_requests(self) -> int:
        count = super().get_num_unfinished_requests()
        if count or self._frozen:
            return count
        draining = self.pause_state == PauseState.PAUSED_NEW
        if self._woken or self.aici.busy or (self.aici.supervisor.can_admit and not draining):
            return len(self.aici.carriers) or 1
        self._drained = draining
        return 0

    def has_finished_requests(self) -> bool:
        # A carrier's id reaches `finished_req_ids_dict` after the step's outputs are made.
        return super().has_finished_requests() or bool(self.finished_req_ids_dict)

    def has_request(self, request_id: str) -> bool:
        return request_id in self.aici.carriers or super().has_request(request_id)

    def set_pause_state(self, pause_state: PauseState) -> None:
        self._drained = self._drained and pause_state == PauseState.PAUSED_NEW
        super().set_pause_state(pause_state)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        # vLLM calls this on sleep and after a weight update too.
        self.aici.sequences.pins.drop_all()
        return super().reset_prefix_cache(*args, **kwargs)

    def shutdown(self) -> None:
        self.aici.supervisor.close()
        super().shutdown()

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Any, int, int, bool]:
        lookup = super()._get_local_prefix_cache_hit
        if not isinstance(request, Segment):
            return lookup(request, max_cache_hit_length)
        limit = request.get_max_cache_hit_length(max_cache_hit_length)
        pins, pin = self.aici.sequences.pins, request.pin
        pinned = pins.usable(pin, request.num_shared, limit) if pin else 0
        hit = None, 0, 0, False
        # The cache holds whole blocks, so it can do better only if it can fill another one.
        index = pinned // self.block_size
        if not pinned or (index < limit // self.block_size and self._may_be_cached(request, index)):
            hit = lookup(request, max_cache_hit_length)
        if pin and pinned and pinned >= hit[1]:
            hit = pins.as_cache_hit(pin, pinned), pinned, 0, False
        blocks, num_tokens, junction, diverged = hit
        boundary = self._saved_states.on_admitted(request, num_tokens, junction)
        return blocks, num_tokens, boundary, diverged

    def _may_be_cached(self, request: Request, index: int) -> bool:
        """Ask about one block, where vLLM's lookup would walk the whole context to reach it."""
        # Other kinds of layer need only the blocks at a hit's end, so one block tells nothing.
        if self.hash_block_size != self.block_size or not self.aici.sequences.pins.all_full:
            return True
        pool = self.kv_cache_manager.block_pool
        return bool(pool.get_cached_block(request.block_hashes[index], [0]))

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # With priorities, vLLM may preempt a request that it scheduled earlier in the same step.
        # The blocks of that step are in the prefix cache by then, and will never be computed.
        manager = self.kv_cache_manager
        tables = manager.get_blocks(request.request_id).blocks
        for group, blocks in zip(manager.coordinator.single_type_managers, tables, strict=True):
            uncomputed = blocks[request.num_computed_tokens // group.block_size :]
            manager.evict_blocks({block.block_id for block in uncomputed})
        if state := self.aici.sequences.by_segment.get(request.request_id):
            state.carrier.record_event(EngineCoreEventType.PREEMPTED)  # for vLLM's metrics
        super()._preempt_request(request, *args, **kwargs)
        if isinstance(request, Segment):
            self.aici.sequences.extensions.on_preempted(request)

    def _make_cached_request_data(
        self, running_reqs: list[Request], *args: Any, **kwargs: Any
    ) -> Any:
        if self.aici.carriers and (reloads := self.aici.sequences.extensions.reloads(running_reqs)):
            self._reloads, reloaded = reloads, {reload.req_id for reload in reloads}
            running_reqs = [each for each in running_reqs if each.request_id not in reloaded]
        return super()._make_cached_request_data(running_reqs, *args, **kwargs)

    def _holds_kv_blocks(self, request: Request) -> bool:
        # vLLM admits such requests first, and even while it drains.
        is_successor = isinstance(request, Segment) and request.continues_run
        return is_successor or super()._holds_kv_blocks(request)

    @property
    def _frozen(self) -> bool:
        return self._drained or self.pause_state == PauseState.PAUSED_ALL

    def _wake(self) -> None:
        self._woken = True
        self._idle_step = None  # a pipeline would schedule nothing until that step has returned
        self._wake_engine()

    def _send_last_outputs(self) -> None:
        if self._send and (taken := self.aici.take_last_outputs()):
            for client_index, outputs in _sort_by_client(taken, {}).items():
                self._send(client_index, outputs)

    def _let_segments_drain(self) -> None:
        """Preempted and first segments wait among new requests, which a drain leaves queued."""
        segments = [request for request in self.waiting if isinstance(request, Segment)]
        self.waiting.remove_requests(segments)
        for segment in segments:
            segment.continues_run = True
            self.kv_holding_waiting.add_request(segment)

    @contextmanager
    def _room_for_edits(self) -> Iterator[None]:
        """Cap prefill chunks while a successor waits: running requests spend the budget first."""
        config = self.scheduler_config
        saved = config.long_prefill_token_threshold, self.adaptive_long_prefill_threshold
        if self.kv_holding_waiting and (prefills := len(self._inflight_prefills)):
            # vLLM pads a one-token request with drafts, and asserts that no cap cuts them.
            decode = 1 + self.num_spec_tokens
            spare = self.max_num_scheduled_tokens - (len(self.running) - prefills) * decode
            # Where it aligns chunks, a cap at or below the alignment would let none advance.
            least = max(decode, getattr(self, "prefill_chunk_alignment", 0) + 1)
            share = max(least, spare // (prefills + 1))
            config.long_prefill_token_threshold = min(share, saved[0] or share)
            self.adaptive_long_prefill_threshold = False
        try:
            yield
        finally:
            config.long_prefill_token_threshold, self.adaptive_long_prefill_threshold = saved

    def _keep_arrival_order(self, output: SchedulerOutput) -> None:
        """Give a successor its run's place in `running`, which orders budget and preemption."""
        new = (self.requests[each.req_id] for each in output.scheduled_new_reqs)
        successors = {r: None for r in new if isinstance(r, Segment) and r.continues_run}
        if successors:
            others = [request for request in self.running if request not in successors]
            by_arrival = attrgetter("arrival_time")
            self.running[:] = merge(others, sorted(successors, key=by_arrival), key=by_arrival)


def _sort_by_client(
    taken: list[tuple[int, EngineCoreOutput]], by_client: dict[int, EngineCoreOutputs]
) -> dict[int, EngineCoreOutputs]:
    for client_index in {index for index, _ in taken}:
        batch = by_client.setdefault(client_index, EngineCoreOutputs())
        append_outputs(batch, [output for index, output in taken if index == client_index])
    return by_client

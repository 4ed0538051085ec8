"""vLLM as a `Backend`: what the plugin does at each point of an engine step.

The synchronous scheduler leaves the device idle from one step's output to the next step's start.
So there, whatever can wait is done in `masks`, while the model runs. The asynchronous scheduler
always has a step in flight, and so does a pipeline.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from vllm_aici.backends.vllm.engine.arrivals import Arrivals
from vllm_aici.backends.vllm.engine.carriers import Carrier, MetricsFeed
from vllm_aici.backends.vllm.engine.decision import Phase
from vllm_aici.backends.vllm.engine.decoding.followers import Miss
from vllm_aici.backends.vllm.engine.decoding.instructions import Conditions, Rows, instruct, keep_up
from vllm_aici.backends.vllm.engine.forced_logprobs import ForcedLogprobs
from vllm_aici.backends.vllm.engine.proposals import Proposals
from vllm_aici.backends.vllm.engine.sequence_manager import SequenceManager
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.engine.timing import MAX_WAIT_S, NEGLIGIBLE_S, SLOW_STEP_S, StepClock
from vllm_aici.backends.vllm.worker.messages import Guess, Instruction, drafts_of
from vllm_aici.core.context import Context
from vllm_aici.core.run import Run
from vllm_aici.core.run.drafting import masks_after
from vllm_aici.core.run.waits import Rest
from vllm_aici.errors import Refusal
from vllm_aici.host.backend import Birth
from vllm_aici.host.loop import Host
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.sandbox.base import Pool

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


@dataclass
class EngineStep:
    """A forward pass in flight."""

    scheduled_at: float
    rows: int | None  # of logits, if it has no other positions
    sampling: list[str]  # the segments that it samples for
    conditions: dict[str, Conditions] = field(default_factory=dict)
    guesses: dict[str, Guess] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    waits: dict[SequenceState, float] = field(default_factory=dict)  # seconds, for each mask
    has_drafts: bool = False  # it makes some that controllers will read
    has_masks: bool = False  # so the device may go on to sample
    is_awaited: bool = False  # edits are due after it, and the next step is to have them


class Orders(NamedTuple):
    """For the workers, by segment."""

    masks: dict[str, list[bytes | None]]  # of its next token, and after each of a drafter's
    draft_masks: dict[str, list[bytes | None]]  # after each token of its controller's draft
    guesses: dict[str, Guess]  # for the server's drafter
    instructed: dict[str, Instruction | None]  # for the sampler hook; `None` if it has the latest


class Driver:
    def __init__(
        self,
        scheduler: "Scheduler",
        context: Context,
        pool: Pool,
        wake: Callable[[], None],
        take_drafts: Callable[[], DraftTokenIds | None],
    ) -> None:
        self.context = context
        self.supervisor = Supervisor(context, pool, wake)
        self.host = Host(self.supervisor, self)
        self.sequences = SequenceManager(scheduler, context, self.host.deliver)
        self._forced = ForcedLogprobs(scheduler, self.sequences.factory)
        self._arrivals = Arrivals(scheduler, self.sequences.factory, self.sequences.pins)
        self._proposals = Proposals(scheduler, context)
        self.carriers: dict[str, Carrier] = {}
        self._by_run: dict[Run, Carrier] = {}
        self._scheduler = scheduler
        self._take_drafts = take_drafts
        self._clock = StepClock(context.config.step_timeout_ms / 1000)
        self._steps: deque[EngineStep] = deque()
        self._metrics = MetricsFeed(self.supervisor, scheduler.parallel_config.data_parallel_index)
        self._run_ended = False
        self._synchronous = scheduler.vllm_config.max_concurrent_batches == 1
        self._scheduled_at = 0.0
        self._postponed: list[tuple[SequenceState, EngineCoreOutput, Conditions]] = []
        self._outputs: list[tuple[int, EngineCoreOutput]] = []

    # Runs.

    def add_request(self, request: Request) -> None:
        carrier = Carrier.of(request, self.context)
        self.carriers[request.request_id] = self._by_run[carrier.run] = carrier
        self.supervisor.changed[carrier.run] = None
        if not self._arrivals.expect(request):
            self._submit(carrier)

    def submit_arrivals(self) -> None:
        for request in self._arrivals.poll():
            self._submit(self.carriers[request.request_id])

    def _submit(self, carrier: Carrier) -> None:
        if carrier.refusal is None:
            try:
                self.host.submit(carrier.run)
            except Refusal as refusal:
                carrier.refusal = refusal

    def abort(self, request_ids: Iterable[str]) -> list[Request]:
        carriers = [self.carriers[i] for i in request_ids if i in self.carriers]
        for carrier in carriers:
            self._remove(carrier)
        if carriers:
            # Under a pause no step follows, and the blocks must still come back.
            self.sequences.release_finished()
        return [carrier.request for carrier in carriers]

    @property
    def busy(self) -> bool:
        """Whether a step would do anything. A run that waits for its client is not work."""
        return bool(self.supervisor.changed or self._run_ended) or any(
            not isinstance(sequence.call, Rest) for sequence in self.sequences.by_sequence
        )

    def _remove(self, carrier: Carrier) -> None:
        self._forced.cancel(carrier)
        self._arrivals.cancel(carrier.request)
        self.host.remove(carrier.run, refused=carrier.refusal is not None)
        del self._by_run[carrier.run], self.carriers[carrier.request.request_id]
        self._run_ended = True
        # Data-parallel front ends count an engine's load by these ids.
        if (finished := self._scheduler.finished_req_ids_dict) is not None:
            finished[carrier.request.client_index].add(carrier.request.request_id)

    # The host's `Backend`.

    def add(self, birth: Birth) -> None:
        request = self._by_run[birth.run].request
        self.sequences.add(birth, request, self._clock.step_s)
        if birth.parent is None:
            self.sequences.by_sequence[birth.children[0]].pin = self._arrivals.take(request)
        # A start is worth a wait where the device has work meanwhile, or a step takes long.
        if birth.parent is None and (self._careful or not self._synchronous):
            self.sequences.by_sequence[birth.children[0]].awaited = True

    def schedule(self) -> bool:
        careful = self._careful
        self._await_edits(careful)
        self._await_siblings()
        any_runs = self.sequences.reconcile(careful, self._clock)
        return any_runs or self._others_have_work()

    # A step.

    @property
    def should_wait(self) -> bool:
        """Whether to let the step in flight end before scheduling the next.

        That leaves the device idle for a moment, where otherwise each edit would skip a step.
        """
        has_stages = self._scheduler.parallel_config.pipeline_parallel_size > 1
        return bool(self._steps) and self._steps[-1].is_awaited and not has_stages

    def on_scheduled(self, output: SchedulerOutput) -> None:
        self._scheduled_at = time.monotonic()
        self.sequences.drafts.on_scheduled(output)
        if self._wants_drafts(output):
            output.has_structured_output_requests = True  # or the drafts stay on the device
        if not self._synchronous:
            self._begin_step(output)

    def _begin_step(self, output: SchedulerOutput) -> None:
        rows = len(output.num_scheduled_tokens) + sum(map(len, drafts_of(output).values()))
        is_decoding = rows == output.total_num_scheduled_tokens
        step = EngineStep(self._scheduled_at, rows if is_decoding else None, [])
        computed: Counter[Run] = Counter()
        for request_id, num_tokens in output.num_scheduled_tokens.items():
            if (state := self.sequences.by_segment.get(request_id)) is None:
                continue
            segment = self._scheduler.requests[request_id]
            start = segment.num_computed_tokens - num_tokens
            if segment.sent_after != segment.num_preemptions:  # the worker has forgotten it
                segment.sent, segment.sent_after = None, segment.num_preemptions
            if segment.pin:
                state.run.recomputed += max(0, segment.num_seen - start)
                self.sequences.pins.release(segment.pin)
                segment.pin = None
            if not state.run.usage.steps:
                self._by_run[state.run].on_scheduled(start)
            computed[state.run] += num_tokens
            if not segment.is_prefill_chunk:
                step.sampling.append(request_id)
                # This makes vLLM deliver the token in flight before it asks for the mask.
                is_steered = state.sequence.steered or segment.foreseen
                if segment.num_output_placeholder_steps > 1 and is_steered:
                    output.pending_structured_output_tokens = True
        self.host.count(computed)
        if output.total_num_scheduled_tokens:
            # The drafts of the step in flight can be had only until this one samples.
            output.pending_structured_output_tokens |= any(s.has_drafts for s in self._steps)
            step.has_drafts = self._wants_drafts(output)
            self._steps.append(step)

    def masks(self, output: SchedulerOutput) -> Orders:
        """While the model runs: how the segments that sample in the newest step are to draw."""
        orders = Orders({}, {}, {}, {})
        if self._synchronous:
            self._begin_step(output)
            self._deliver_postponed()
        if not output.total_num_scheduled_tokens:
            return orders
        step = self._steps[-1]
        step.has_masks = True
        if not step.sampling:
            return orders
        self.host.pump(0)
        states = {i: state for i in step.sampling if (state := self.sequences.by_segment.get(i))}
        foreseeing = [state for state in states.values() if state.is_foreseeing]
        due = [state for state in states.values() if state.current and state.sequence.steered]
        if self._scheduler.num_spec_tokens:
            # Drafts can bring the ends of several leases in a step, and each takes a round trip.
            due += [state for state in states.values() if state.is_behind]
        step.waits = self._wait(due + foreseeing, self._clock.timeout_s)
        extensions = self.sequences.extensions
        for state in foreseeing:
            keep_up(state)
            extensions.confirm(state)
        editing = sum(s.edits_next and not extensions.foreseeable(s) for s in states.values())
        drafts = drafts_of(output)
        most_edit = 2 * editing > len(output.num_scheduled_tokens)
        step.is_awaited = most_edit or (bool(drafts) and self.sequences.drafts.are_awaited)
        step.misses = self.sequences.followers.misses(states, output.num_scheduled_tokens)
        for request_id, state in states.items():
            segment = self._scheduler.requests[request_id]
            # Without an answer the last mask is a guess, which `core` checks afterwards.
            rows = state.masks_for(segment, 1 + self._scheduler.num_spec_tokens)
            if any(rows):
                orders.masks[request_id] = rows
            if request_id in drafts and state.current:
                after = orders.draft_masks[request_id] = masks_after(
                    state.sequence, drafts[request_id]
                )
                rows = rows + after
            if segment is state.segment and (guess := self._proposals.guess(state)):
                orders.guesses[request_id] = step.guesses[request_id] = guess
            keep_up(state)
            instruction = instruct(state, segment)
            if segment.instructed:
                orders.instructed[request_id] = instruction
            step.conditions[request_id] = Conditions(rows, segment.sampling)
        if self._synchronous:
            self._collect_outputs(list(self.supervisor.changed))
        return orders

    def on_outputs(self, outputs: list[EngineCoreOutput], rows: dict[str, Rows]) -> None:
        """After a forward pass: hand each controller its tokens."""
        step = self._steps.popleft()
        duration = self._clock.on_step_end(step.scheduled_at)
        if step.rows:
            self._clock.pass_cost.add(step.rows, duration)
        for awaited, seconds in step.waits.items():
            if seconds > max(NEGLIGIBLE_S, 0.8 * duration):
                awaited.backoff.on_late()  # in time, but it held up every other request
        self.sequences.followers.on_step_end(step.misses)
        may_postpone = self._synchronous and not self._careful
        drafts = self._next_drafts(step)
        for output in outputs:
            if state := self.sequences.by_segment.get(request_id := output.request_id):
                under = step.conditions[request_id]
                if self._scheduler.num_spec_tokens:
                    guess = step.guesses.get(request_id)
                    self._proposals.on_output(state, output.new_token_ids, guess)
                if request_id in rows or request_id in drafts:
                    proposed = tuple(takewhile(lambda t: t >= 0, drafts.get(request_id, ())))
                    under = Conditions(under.masks, under.sampling, rows.get(request_id), proposed)
                if may_postpone and self.sequences.postpone(state, output):
                    self._postponed.append((state, output, under))
                else:
                    self.sequences.on_output(state, output, under)
            elif carrier := self._forced.on_output(output):
                self.supervisor.changed[carrier.run] = None
        self.sequences.flush()

    def take_outputs(self) -> list[tuple[int, EngineCoreOutput]]:
        """What the carriers have to tell their clients, with each client's index."""
        self._collect_outputs(list(self.supervisor.changed))
        taken, self._outputs = self._outputs, []
        if self._run_ended:
            # So that an engine with no requests left has no blocks in use either.
            self.sequences.release_finished()
        # An engine that has no more to do takes no further step in which to report.
        is_last = self._run_ended or (
            bool(self.carriers) and not self._scheduler.get_num_unfinished_requests()
        )
        if metrics := self._metrics.take_output(force=is_last):
            taken.append((0, metrics))
        self._run_ended = False
        return taken

    def take_last_outputs(self) -> list[tuple[int, EngineCoreOutput]]:
        """The outputs so far, if a run has ended. Its client need not wait for the step."""
        self._collect_outputs([run for run in self.supervisor.changed if run.done])
        if not self._run_ended:
            return []
        taken, self._outputs = self._outputs, []
        return taken

    @property
    def _careful(self) -> bool:
        # Asynchronous scheduling gets its speed from running ahead, so it never waits for all.
        return self._synchronous and self._clock.step_s > SLOW_STEP_S

    def _wants_drafts(self, output: SchedulerOutput) -> bool:
        states = filter(None, map(self.sequences.by_segment.get, output.num_scheduled_tokens))
        return bool(self._scheduler.num_spec_tokens) and any(
            s.sequence.reads_drafts for s in states
        )

    def _next_drafts(self, ended: EngineStep) -> dict[str, list[int]]:
        """Those made after this step, for controllers to mask. Wrong ones would only lose work."""
        # Once a later step may sample, asking would wait for its drafts too.
        if not ended.has_drafts or any(step.has_masks for step in self._steps):
            return {}
        drafts = self._take_drafts()
        return dict(zip(drafts.req_ids, drafts.draft_token_ids, strict=True)) if drafts else {}

    def _deliver_postponed(self) -> None:
        postponed, self._postponed = self._postponed, []
        for state, output, under in postponed:
            self.sequences.on_output(state, output, under)

    def _collect_outputs(self, runs: list[Run]) -> None:
        for run in runs:
            del self.supervisor.changed[run]
            carrier = self._by_run[run]
            outputs = carrier.take_outputs()
            for output in outputs:
                self._outputs.append((carrier.request.client_index, output))
            if outputs and outputs[-1].finished:
                self._remove(carrier)
            else:
                self._forced.request(carrier)

    def _await_edits(self, careful: bool) -> None:
        """Wait briefly where an edit is likely: one that is known now costs no forward pass."""
        due = [
            state
            for state in self.sequences.by_sequence.values()
            if state.awaited
            and (careful or state.between_calls is Phase.EDITING or not state.current)
        ]
        if due:
            # A burst is worked off in turn, and its stragglers would cost passes of their own.
            is_worth_a_step = careful and not self._others_have_work()
            most_s = min(self._clock.step_s, MAX_WAIT_S) if is_worth_a_step else 0.0
            can_wait = self.sequences.drafts.turns.can_wait
            prompt = [state for state in due if not (state.backoff.slow or can_wait(state))]
            self._wait(prompt, self._edit_budget_s(), most_s)
            for state in due:
                state.awaited = False

    def _await_siblings(self) -> None:
        """Forks come to life one by one, and a pass for the first would put the last a pass behind.

        So a run that has the engine to itself waits for them, for as long as a pass takes.
        """
        if len(self.carriers) > 1 or self.sequences.has_plain_requests:
            return
        forks = [state for state in self.sequences.by_sequence.values() if state.is_new_fork]
        if not all(state.sequence.owes_answer for state in forks):
            self._wait(forks, min(self._clock.step_s, self._clock.timeout_s / 2))
            for state in forks:
                state.is_new_fork = False

    def _edit_budget_s(self) -> float:
        if not self._others_have_work():
            # No plain request waits, and an answer that misses the step costs its run a whole one.
            share = 2 if len(self.carriers) == 1 else 4
            return min(4 * self._clock.timeout_s, self._clock.step_s / share)
        budget_s = min(self._clock.timeout_s, self._clock.step_s / 4)
        if not self._steps:
            return budget_s
        # Scheduling needs the rest of the step in flight, or the device would stand idle.
        return min(budget_s, self._clock.until_halfway_s(self._steps[-1].scheduled_at))

    def _wait(
        self, states: list[SequenceState], limit_s: float, most_s: float = 0.0
    ) -> dict[SequenceState, float]:
        """Wait for answers, and return how long each took. Only a missed step timeout is late.

        Each answer renews the limit, until `most_s` have passed.
        """
        waits: dict[SequenceState, float] = {}
        start, until_s = time.monotonic(), limit_s
        pending = [state for state in states if state.sequence.owes_answer]
        while pending and (remaining := start + until_s - time.monotonic()) > 0:
            self.host.pump(remaining)
            waited, before = time.monotonic() - start, len(pending)
            if waited > NEGLIGIBLE_S:
                waits.update((state, waited) for state in pending if not state.sequence.owes_answer)
            pending = [state for state in pending if state.sequence.owes_answer]
            if len(pending) < before:
                until_s = max(until_s, min(waited + limit_s, most_s))
        if limit_s >= self._clock.timeout_s:
            for state in pending:
                state.backoff.on_late()
                self.host.count_late()
        return waits

    def _others_have_work(self) -> bool:
        return bool(self._steps) or self.sequences.has_plain_requests

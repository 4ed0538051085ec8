"""Takes each message of a guest, and each result of the engine, to where it belongs."""

from collections.abc import Iterable

from msgspec import structs

from vllm_aici import protocol as p
from vllm_aici.config import MAX_LOG_BYTES, MIB, flag
from vllm_aici.core import events
from vllm_aici.core.actions import Split, TimeAsk
from vllm_aici.core.beams import BeamSearch
from vllm_aici.core.checks import check_json
from vllm_aici.core.context import Context
from vllm_aici.core.events import FinishReason, RunSpec
from vllm_aici.core.run import edits
from vllm_aici.core.run.state import RunState
from vllm_aici.core.run.waits import wake
from vllm_aici.core.sampling import check_change
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.errors import ControllerError
from vllm_aici.logits.analysis import takes_drafts

MAX_MESSAGES_PER_STEP = 100_000
# The API process keeps every fork's tokens until the run ends.
FORKS_IN_ALL_PER_LIVE = 64
MAX_GATHERED_BYTES = 16 * MIB
MAX_ERROR_CHARS = 1 << 16
MAX_WARNINGS = 32


class Run(RunState):
    def __init__(
        self, context: Context, spec: RunSpec, prompt: list[int], request: p.RequestInfo
    ) -> None:
        super().__init__(context, spec, prompt, request)
        self._asks: dict[int, Sequence] = {}
        self._num_asks = 0
        self._log_bytes = 0

    def start(self) -> None:
        first = self.sequences[0]
        self.add(first)
        if self.spec.program is None:
            self.on_message(first, p.Sample(lease=p.Lease(self.request.max_tokens)))

    def fail(self, sequence: Sequence, error: str) -> None:
        self.finish(sequence, "fail", error)
        wake(self)

    # From a guest.

    def on_message(self, sequence: Sequence, message: p.GuestMessage) -> None:
        if sequence.finish_reason is not None:
            return
        steps = self.usage.sampled_tokens
        try:
            sequence.messages += 1
            if sequence.call is not None and not isinstance(message, p.Exit):
                raise ControllerError("the controller sent a message while it waited for a reply")
            if sequence.messages > MAX_MESSAGES_PER_STEP:
                raise ControllerError(f"more than {MAX_MESSAGES_PER_STEP} calls in one step")
            self._handle(sequence, message)
        except ControllerError as error:
            self.finish(sequence, "fail", str(error))
        wake(self, stepped=self.usage.sampled_tokens > steps and sequence.call is not message)

    def _handle(self, sequence: Sequence, message: p.GuestMessage) -> None:
        match message:
            case p.Sample():
                edits.begin_sample(self, sequence, message)
            case p.Splice():
                if not sequence.spliced:
                    self.count_step(sequence)
                sequence.spliced = True
                edits.apply_splice(self, sequence, message)
            case p.Log(text):
                self._log(sequence, text)
            case p.ReadVar(name):
                self.tell(sequence, self.variables.read(name))
            case p.WriteVar():
                outcome = self.variables.write(message)
                if isinstance(outcome, p.Written):
                    self.emit(events.Wrote(sequence.id, message))
                self.tell(sequence, outcome)
            case p.Fork(count):
                self._fork(sequence, count, has_room=False)
            case p.Idle():
                self.count_step(sequence)
                sequence.call = message
            case p.Gather():
                self._gather(sequence, message)
            case p.WaitForks(ids) if any(i >= len(self.sequences) for i in ids):
                self.tell(sequence, p.Refused(f"this run has no fork {max(ids)}"))
            case p.WaitVars(names):
                sequence.call = p.WaitVars(names[:])
            case p.WaitForks(ids):
                sequence.call = p.WaitForks(ids[:])
            case p.ListSequences():
                self.tell(sequence, p.Sequences(list(self.live)))
            case p.Score() | p.TopLogprobs():
                self._probe(sequence, message)
            case p.Beams():
                self._search(sequence, message)
            case p.Ask():
                self._ask(sequence, message)
            case p.Delegate():
                self.tell(sequence, p.Refused("there are no shared workers"))
            case p.SetResult(json, entry):
                check_json(json)
                if entry > len(self.spec.stack.inner):
                    raise ControllerError(f"the stack has no entry {entry}")
                sequence.results[entry] = json
            case p.Warn(text, private=False):
                if text not in self.warnings and len(self.warnings) < MAX_WARNINGS:
                    self.warnings[text] = None
                    self._log(sequence, f"warning: {text}\n")
            case p.SetPrompt(tokens):
                edits.set_prompt(self, sequence, tokens)
            case p.CancelOthers():
                for other in [s for s in self.live.values() if s is not sequence]:
                    self.finish(other, "abort")
            case p.Exit(error, cancelled, micros, killed, unfit):
                sequence.unfit = unfit[:MAX_ERROR_CHARS]
                self.micros[sequence.id] += micros
                self.context.counts["controller_micros"] += micros
                self.context.counts["sandbox_kills"] += killed
                reason: FinishReason = "fail" if error else "abort" if cancelled else "aici-stop"
                self.finish(sequence, reason, error[-MAX_ERROR_CHARS:])

    def _fork(self, parent: Sequence, count: int, has_room: bool) -> None:
        config = self.context.config
        if len(self.live) + count - 1 > config.max_forks:
            limit = f"{flag('max_forks')} is {config.max_forks}"
            self.tell(parent, p.Refused(f"{len(self.live) + count - 1} live forks, but {limit}"))
        elif len(self.sequences) + count - 1 > (in_all := FORKS_IN_ALL_PER_LIVE * config.max_forks):
            limit = f"{FORKS_IN_ALL_PER_LIVE} times {flag('max_forks')}"
            self.tell(parent, p.Refused(f"a run may have {in_all} forks in all ({limit})"))
        elif not (has_room or self.context.admission.may_fork(self.share, parent, count - 1)):
            parent.call = p.Fork(count)
        else:
            self.count_step(parent)
            self.usage.sampled_tokens += count - 1
            self.context.counts["forks"] += count - 1
            children = [parent.child(len(self.sequences) + i, i + 1) for i in range(count - 1)]
            parent.reseed("branch 0")
            self.sequences += children
            for child in children:
                self.add(child)
                self.emit(events.Branched(child.id, parent.id))
            self.actions.append(Split([parent, *children]))

    def _probe(self, sequence: Sequence, call: p.Score | p.TopLogprobs) -> None:
        edits.pad(self, sequence)
        continuations = call.continuations if isinstance(call, p.Score) else [[]]
        length = len(sequence.context) + max(map(len, continuations), default=0)
        if length >= self.context.max_model_len:
            self.tell(sequence, p.Refused(f"{length} tokens to score fill the model's context"))
            return
        for continuation in continuations:
            self.context.checks.tokens(continuation)
            self.usage.ff_tokens += len(continuation) + 1
        self.count_step(sequence)
        sequence.call = call

    def _search(self, sequence: Sequence, call: p.Beams) -> None:
        edits.pad(self, sequence)
        self.count_step(sequence)
        limit = self.limit(sequence)
        check_change(p.Sampling(), call.sampling, self.context, limit)
        if not takes_drafts(call.sampling):
            raise ControllerError("beams can have neither state nor followers")
        if (length := min(call.max_tokens, limit - len(sequence))) <= 0:
            self.tell(sequence, p.Continuations([p.Beam([], 0.0, 0.0)]))
            return
        sequence.discard_draws()  # those made ahead would pass for the beams' own
        sequence.call = call = structs.replace(call, max_tokens=length)
        mask, eos_ids = self.context.checks.mask(call.mask), self.context.vocabulary.eos_ids
        self.searches[sequence] = BeamSearch(sequence, call, mask, eos_ids)

    def _gather(self, sequence: Sequence, gather: p.Gather) -> None:
        check_json(gather.json)
        # Every fork gets every value, and the engine's thread does the sending.
        most = MAX_GATHERED_BYTES // len(self.live) ** 2
        if len(gather.json) > most:
            limit = f"among {len(self.live)} forks a gathered value may take {most} bytes"
            self.tell(sequence, p.Refused(f"{limit}, not {len(gather.json)}"))
            return
        self.count_step(sequence)
        sequence.call = gather

    def _ask(self, sequence: Sequence, ask: p.Ask) -> None:
        check_json(ask.json)
        if not self.spec.can_ask:
            self.tell(sequence, p.Refused("ask needs a streamed /v1/run request", "RuntimeError"))
            return
        if not self.context.admission.begin_ask(self.share, sequence):
            limit = f"{self.context.config.max_waiting} sandboxes ({flag('max_waiting')})"
            full = f"no room for another ask: runs that wait for a client may hold {limit}"
            self.tell(sequence, p.Refused(full, "RuntimeError"))
            return
        ask_id, self._num_asks = self._num_asks, self._num_asks + 1
        self._asks[ask_id] = sequence
        sequence.call = ask
        self.emit(events.Asked(sequence.id, ask_id, ask.json))
        self.actions.append(TimeAsk(sequence, ask_id))

    def _log(self, sequence: Sequence, text: str) -> None:
        self._log_bytes += len(text.encode())
        if self._log_bytes > MAX_LOG_BYTES:
            raise ControllerError(f"a run's logs may take {MAX_LOG_BYTES} bytes")
        if self.reply:
            sequence.logs.append(text)
        self.emit(events.Logged(sequence.id, text))

    # From the engine and the client.

    def on_draws(self, sequence: Sequence, draws: list[Draw], drafts: Iterable[int] = ()) -> None:
        """Take draws that continue `sequence` as of its current `edits`, or one for each beam."""
        try:
            if search := self.searches.get(sequence):
                self._advance_search(sequence, search, draws)
            else:
                sequence.ahead.extend(draws)
                sequence.drafts = list(drafts)
                edits.accept(self, sequence)
        except ControllerError as error:
            self.finish(sequence, "fail", str(error))
        wake(self, stepped=True)

    def on_probed(self, sequence: Sequence, reply: p.Scores | p.Likeliest | p.Refused) -> None:
        self.tell(sequence, reply)
        wake(self, stepped=True)

    def on_room(self, sequence: Sequence) -> None:
        """Make the forks that `sequence` has waited for."""
        fork, sequence.call = sequence.call, None
        assert isinstance(fork, p.Fork)
        self._fork(sequence, fork.count, has_room=True)
        wake(self, stepped=True)

    def on_answer(self, ask_id: int, json: bytes | None) -> bool:
        """Resume an `ask`, with `None` if it timed out. Return whether it was open."""
        sequence = self._asks.pop(ask_id, None)
        if sequence is None or sequence.finish_reason is not None:
            return False
        self.context.admission.end_ask(self.share, sequence)
        if json is None:
            limit = f"{self.context.config.ask_timeout_s:g} s ({flag('ask_timeout_s')})"
            self.tell(sequence, p.Refused(f"no answer within {limit}", "TimeoutError"))
        else:
            self.tell(sequence, p.Answered(json))
        return True

    def _advance_search(self, sequence: Sequence, search: BeamSearch, draws: list[Draw]) -> None:
        self.usage.ff_tokens += len(draws)
        search.advance(draws)
        if not search.live:
            del self.searches[sequence]
            self.tell(sequence, p.Continuations(search.finished))

"""Takes each message of a guest, and each result of the engine, to where it belongs."""

from array import array
from collections.abc import Iterable

from msgspec import structs

from vllm_aici import protocol as p
from vllm_aici.config import MAX_LOG_BYTES, MIB, flag
from vllm_aici.core import events
from vllm_aici.core.actions import Restart, Split, TellOperator, TimeAsk
from vllm_aici.core.beams import BeamSearch
from vllm_aici.core.checks import check_json
from vllm_aici.core.context import Context
from vllm_aici.core.events import FinishReason, Report, RunSpec
from vllm_aici.core.reply import Reply
from vllm_aici.core.run import drafting, edits
from vllm_aici.core.run.retelling import Retelling
from vllm_aici.core.run.state import RunState
from vllm_aici.core.run.waits import wake
from vllm_aici.core.sampling import check_change, with_readouts
from vllm_aici.core.sequence import Draw, Sequence, Tokens
from vllm_aici.core.tally import Tally
from vllm_aici.errors import ControllerError
from vllm_aici.logits.analysis import takes_drafts

MAX_MESSAGES_PER_STEP = 100_000
# The API process keeps every fork's tokens until the run ends.
FORKS_IN_ALL_PER_LIVE = 64
MAX_GATHERED_BYTES = 16 * MIB
MAX_ERROR_CHARS = 1 << 16
MAX_WARNINGS = 32
MAX_PRIVATE_LOG_CHARS = 1 << 14  # what one run of a preset may print to the server's log


class Run(RunState):
    def __init__(
        self, context: Context, spec: RunSpec, prompt: Tokens, request: p.RequestInfo
    ) -> None:
        super().__init__(context, spec, prompt, request)
        self._asks: dict[int, Sequence] = {}
        self._num_asks = 0
        self._log_bytes = self._private_log_chars = 0
        self._retelling: Retelling | None = None
        self._retold_steps: dict[int, p.Step] = {}
        self._culprits: dict[int, int] = {}
        self.status = 400  # if there is an `error`: 500 if that is not the client's fault
        self.tally = Tally(spec)

    def start(self) -> None:
        first = self.sequences[0]
        self.add(first)
        if self.spec.program is None:
            self.on_message(first, p.Sample(lease=p.Lease(self.request.max_tokens)))

    def report(self) -> Report:
        report = super().report()
        if not self.error:
            return report
        status = self.status if report.done else report.status
        return structs.replace(report, status=status, culprits=self._culprits)

    # Failures.

    def fail(self, sequence: Sequence, error: str, status: int | None = None) -> None:
        self.finish(sequence, "fail", error, status)
        wake(self)

    def abort(self, error: str = "") -> None:
        """End the run from outside. An error is the server's."""
        if error and not (self.error or self.done):
            self.error, self.status = error, 500
        self.stop("fail" if error else "abort", error)

    def finish(
        self, sequence: Sequence, reason: FinishReason, error: str = "", status: int | None = None
    ) -> None:
        if error and not self.error and sequence.id in self.live:
            stack = self.spec.stack
            # Where all the code is a preset's and the request sets no limits, so is the fault.
            is_all_preset = stack.private > len(stack.inner) and not self.restrictions
            status = status or (500 if is_all_preset else 400)
            if status == 500 and stack.private:
                self.tally.add("preset_failures", name="plain" if self.spec.fallback else "fail")
                self.actions.append(TellOperator("failed", error))
                error = f"the preset {stack.preset} failed; the server's log says why"
                if self.spec.fallback:
                    self._go_on_without_preset(sequence, self.spec.fallback)
                    return
            self.status = status
        super().finish(sequence, reason, error)

    def _go_on_without_preset(self, failed: Sequence, plain: p.Program) -> None:
        """Start the request's own entries anew, and retell them what may already be sent."""
        spec, stack = self.spec, self.spec.stack
        first, *inner = stack.inner[stack.private - 1 :] or [p.Entry(plain)]
        stack = structs.replace(stack, inner=inner, private=0)
        self.tally.drop_entries(spec.stack.private)
        self.spec = structs.replace(spec, program=first.program, arg=first.arg, stack=stack)
        sequence = Sequence(len(self.sequences), array("i"), 0, self.request.seed)
        if failed.settled > failed.prompt_kept:
            sequence.set_prompt(failed.tokens(0, failed.prompt_kept))
            sequence.prompt_len = failed.prompt_len
            self._retelling = Retelling(failed.tokens(0, failed.settled))
        else:
            sequence.set_prompt(self.prompt)
            self.reply = Reply(self.prompt, self.context.vocabulary, stack.options)
        sequence.sampling = with_readouts(sequence.sampling, spec, self.request)
        self._retold_steps = {at: s for at, s in failed.steps.items() if at < failed.settled}
        sequence.veiled = failed.veiled
        self.add(sequence)
        for old in self.sequences:
            super().finish(old, "abort")
            old.finish_reason = "abort"  # also if it had ended, or it would become the reply
        self.sequences.append(sequence)
        self._results.clear()
        self.warnings[f"the preset {stack.preset} failed, and the reply went on without it"] = None
        self.actions.append(Restart(sequence))

    def _retell(self, retelling: Retelling, sequence: Sequence) -> None:
        if len(self.live) > 1 or not retelling.advance(self, sequence):
            preset = self.spec.stack.preset
            error = f"the preset {preset} failed, and the reply cannot go on from what it wrote"
            self.finish(sequence, "fail", error, 500)
        elif retelling.is_complete:
            sequence.settled = max(sequence.settled, retelling.agreed)
            sequence.steps |= self._retold_steps
            self._retelling = None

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
            if self._retelling:
                sequence.discard_draws()  # the engine may have drawn ahead
            self._handle(sequence, message)
            if self._retelling and sequence.finish_reason is None:
                self._retell(self._retelling, sequence)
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
                if message.backtrack and not message.heal:
                    edits.veil(self, sequence, message)
                    if sequence.private_from is None:
                        self.tally.add("rewinds")
                edits.apply_splice(self, sequence, message)
            case p.Log(text, private=False):
                self._log(sequence, text)
            case p.Log(text) if self.spec.stack.private:
                if text := text[: MAX_PRIVATE_LOG_CHARS - self._private_log_chars]:
                    self._private_log_chars += len(text)
                    self.actions.append(TellOperator("prints", text))
            case p.Counted(name, n, entry):
                self.tally.add_event(entry, name, min(n, 1 << 31))
            case p.Predict():
                drafting.predict(sequence, message)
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
            case p.ReadConversation(field):
                self.tell(sequence, p.Answered(getattr(self.spec.conversation, field)))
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
            case p.Warn(text) if self.spec.stack.private:
                self.actions.append(TellOperator("warns", text))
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
                # A guest that can still speak says whether a preset's entry is to blame. One
                # that was killed under a preset ran nothing but the operator's code.
                if has_preset := bool(self.spec.stack.private):
                    error = error and (message.private_error or error)
                is_ours = message.server_fault or (has_preset and (killed or message.private_error))
                status = 500 if is_ours else 400
                own = message.entry - self.spec.stack.private
                if error and not (is_ours or killed) and 0 <= own <= len(self.spec.stack.inner):
                    # Under a preset a client sees every fork as the first.
                    self._culprits[0 if self.spec.stack.preset else sequence.id] = own
                self.finish(sequence, reason, error[-MAX_ERROR_CHARS:], status)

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

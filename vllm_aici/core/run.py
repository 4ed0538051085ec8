"""A run: every transition of its sequences.

Messages from guests and draws from the engine come in. What has to happen in the sandbox goes out
as `actions`, and what the client should know as a `Report`. The engine reads what it needs from
each `Sequence`. A `ControllerError` fails the one sequence at fault, and never leaves this module.
"""

from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec import structs

from vllm_aici import protocol as p
from vllm_aici.config import MAX_LOG_BYTES, MIB, flag
from vllm_aici.core import events
from vllm_aici.core.actions import Action, End, Split, Tell, TimeAsk
from vllm_aici.core.admission import Share
from vllm_aici.core.beams import BeamSearch
from vllm_aici.core.checks import check_json
from vllm_aici.core.context import Context
from vllm_aici.core.events import FinishReason, Outcome, Report, RunSpec, Usage
from vllm_aici.core.reply import Reply
from vllm_aici.core.restrictions import Restrictions
from vllm_aici.core.sampling import check_change, with_followers_by, with_readouts
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.core.states import advanced
from vllm_aici.core.variables import Variables
from vllm_aici.errors import ControllerError
from vllm_aici.logits.analysis import takes_drafts

MAX_MESSAGES_PER_STEP = 100_000
# The API process keeps every fork's tokens until the run ends.
FORKS_IN_ALL_PER_LIVE = 64
MAX_GATHERED_BYTES = 16 * MIB
MAX_ERROR_CHARS = 1 << 16
MAX_WARNINGS = 32

Wait = p.WaitVars | p.WaitForks | p.Gather  # for another fork
Rest = Wait | p.Idle | p.Ask | p.Fork  # needs no forward pass
_WaitOrIdle = Wait | p.Idle


class Run:
    def __init__(
        self, context: Context, spec: RunSpec, prompt: list[int], request: p.RequestInfo
    ) -> None:
        self.context = context
        self.spec = spec
        self.prompt = prompt
        self.request = request
        self.usage = Usage()
        self.recomputed = 0  # positions that the engine computed again after an edit
        self.actions: list[Action] = []
        options = spec.stack.options
        self.reply = Reply(prompt, context.vocabulary, options) if spec.reply else None
        self.restrictions = None
        if Restrictions.are_in(options):
            writers = ", ".join(spec.stack.names(spec.program))
            self.restrictions = Restrictions(options, context.vocabulary, writers)
        self.error = ""  # of the first fork to fail

        first = Sequence(0, array("i"), 0, request.seed)
        first.set_prompt(prompt)
        first.sampling = with_readouts(first.sampling, spec.top_logprobs)
        self.sequences = [first]
        self.live: dict[int, Sequence] = {}
        self.searches: dict[Sequence, BeamSearch] = {}  # of those that have called `Beams`

        self._share = Share()
        self._variables = Variables()
        self._asks: dict[int, Sequence] = {}
        self._num_asks = 0
        self._log_bytes = 0
        # For each entry, the lowest finished fork's, with its id.
        self._results: dict[int, tuple[int, bytes]] = {}
        self._warnings: dict[str, None] = {}
        self._events: list = []
        self._micros: Counter[int] = Counter()

    @property
    def done(self) -> bool:
        return not self.live and self.sequences[0].finish_reason is not None

    @property
    def chosen(self) -> Sequence | None:
        """The fork whose text is the reply, if that is decided."""
        if len(self.sequences) == 1:
            return None if self.sequences[0].finish_reason == "abort" else self.sequences[0]
        candidates = [s for s in self.sequences if s.finish_reason != "abort"]
        return candidates[0] if candidates and (self.done or len(candidates) == 1) else None

    def limit(self, sequence: Sequence) -> int:
        """The most tokens that `sequence` may have."""
        lead = sequence.pad
        for program in sequence.sampling.programs:
            for follower in program.followers:
                lead = max(lead, len(follower.prompt) - follower.start)
        return min(sequence.prompt_len + self.request.max_tokens, self.context.max_model_len - lead)

    def start(self) -> None:
        first = self.sequences[0]
        self._add(first)
        if self.spec.program is None:
            self.on_message(first, p.Sample(lease=p.Lease(self.request.max_tokens)))

    def stop(self, reason: FinishReason, error: str = "") -> None:
        if not self.live and not self.done:
            self._add(self.sequences[0])
        for sequence in list(self.live.values()):
            self._finish(sequence, reason, error)

    def fail(self, sequence: Sequence, error: str) -> None:
        self._finish(sequence, "fail", error)
        self._wake()

    def release(self) -> list[int]:
        """Return the tokens of the reply that have become final."""
        if self.reply is None or self.error:
            return []
        try:
            tokens = self.reply.release(self.chosen, self.restrictions)
            if self.reply.unscored.stop >= self.context.max_model_len:
                raise ControllerError("forced text that fills the context can have no logprobs")
            return tokens
        except ControllerError as error:
            self.error = str(error)
            self.stop("fail", self.error)
            return []

    def outcome(self) -> Outcome:
        """As it stands now, for the run may yet go on."""
        chosen = self.chosen
        results = {entry: json for entry, (_, json) in self._results.items()}
        results |= chosen.results if chosen else {}
        entries = range(len(self.spec.stack.inner) + (self.spec.program is not None))
        logs = "".join(chosen.logs) if chosen else ""
        return Outcome([results.get(entry) for entry in entries], list(self._warnings), logs)

    def report(self) -> Report:
        if self.spec.stack.preset:
            self._events = self._linear_events()
        outcome = self.outcome() if self.done else Outcome()
        report = Report(self._events, dict(self._micros), self.usage, self.done, outcome)
        self._events = []
        self._micros.clear()
        return report

    def _linear_events(self) -> list:
        """Under a preset a client sees the reply alone. What was taken back could be banned."""
        shown: list[events.Event] = [
            structs.replace(event, seq_id=0)
            for event in self._events
            if isinstance(event, events.Logged | events.Asked | events.Wrote)
        ]
        if tokens := self.release():
            shown.append(events.Spliced(0, 0, tokens, forced=False))
        if self.done:
            reason = "fail" if self.error else self.chosen and self.chosen.finish_reason
            shown.append(events.Finished(0, reason or "abort", self.error))
        return shown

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
            self._finish(sequence, "fail", str(error))
        self._wake(stepped=self.usage.sampled_tokens > steps and sequence.call is not message)

    def _handle(self, sequence: Sequence, message: p.GuestMessage) -> None:
        match message:
            case p.Sample():
                self._sample(sequence, message)
            case p.Splice():
                if not sequence.spliced:
                    self._step(sequence)
                sequence.spliced = True
                self._splice(sequence, message)
            case p.Log(text):
                self._log(sequence, text)
            case p.ReadVar(name):
                self._tell(sequence, self._variables.read(name))
            case p.WriteVar():
                outcome = self._variables.write(message)
                if isinstance(outcome, p.Written):
                    self._emit(events.Wrote(sequence.id, message))
                self._tell(sequence, outcome)
            case p.Fork(count):
                self._fork(sequence, count, has_room=False)
            case p.Idle():
                self._step(sequence)
                sequence.call = message
            case p.Gather():
                self._gather(sequence, message)
            case p.WaitForks(ids) if any(i >= len(self.sequences) for i in ids):
                self._tell(sequence, p.Refused(f"this run has no fork {max(ids)}"))
            case p.WaitVars(names):
                sequence.call = p.WaitVars(names[:])
            case p.WaitForks(ids):
                sequence.call = p.WaitForks(ids[:])
            case p.ListSequences():
                self._tell(sequence, p.Sequences(list(self.live)))
            case p.Score() | p.TopLogprobs():
                self._probe(sequence, message)
            case p.Beams():
                self._search(sequence, message)
            case p.Ask():
                self._ask(sequence, message)
            case p.Delegate():
                self._tell(sequence, p.Refused("there are no shared workers"))
            case p.SetResult(json, entry):
                check_json(json)
                if entry > len(self.spec.stack.inner):
                    raise ControllerError(f"the stack has no entry {entry}")
                sequence.results[entry] = json
            case p.Warn(text):
                if text not in self._warnings and len(self._warnings) < MAX_WARNINGS:
                    self._warnings[text] = None
                    self._log(sequence, f"warning: {text}\n")
            case p.SetPrompt(tokens):
                self._set_prompt(sequence, tokens)
            case p.CancelOthers():
                for other in [s for s in self.live.values() if s is not sequence]:
                    self._finish(other, "abort")
            case p.Exit(error, cancelled, micros, killed, unfit):
                sequence.unfit = unfit[:MAX_ERROR_CHARS]
                self._micros[sequence.id] += micros
                self.context.counts["controller_micros"] += micros
                self.context.counts["sandbox_kills"] += killed
                reason: FinishReason = "fail" if error else "abort" if cancelled else "aici-stop"
                self._finish(sequence, reason, error[-MAX_ERROR_CHARS:])

    def _set_prompt(self, sequence: Sequence, tokens: list[int]) -> None:
        if self.usage.sampled_tokens:
            raise ControllerError("the prompt can only be replaced before the first step")
        if tokens[: self.spec.media_end] != self.prompt[: self.spec.media_end]:
            raise ControllerError("the prompt can only be changed after its images and other media")
        if len(tokens) >= self.context.max_model_len:
            raise ControllerError(f"a prompt of {len(tokens)} tokens fills the model's context")
        self.context.checks.tokens(tokens)
        sequence.set_prompt(tokens)
        if self.reply:
            self.reply = Reply(tokens, self.context.vocabulary, self.spec.stack.options)
        self._emit(events.PromptSet(sequence.id, tokens))

    def _sample(self, sequence: Sequence, sample: p.Sample) -> None:
        checks = self.context.checks
        self._micros[sequence.id] += sample.micros
        self.context.counts["controller_micros"] += sample.micros
        if sample.sampling is not None or sequence.sampling.programs:
            self._set_sampling(sequence, sample.sampling)
        if (length := len(sequence)) >= self.limit(sequence):
            self._finish(sequence, "length")
            return
        if sample.lease and sample.splices:
            raise ControllerError("a lease cannot have splices")
        if sample.lease and sample.lease.until is not None:
            checks.mask_size(sample.lease.until)
        mask = checks.mask(sample.mask)
        sequence.mask_repeats = sequence.mask_repeats + 1 if mask == sequence.mask else 0
        sequence.mask = mask
        if self.restrictions:
            self.restrictions.check_mask(sequence)
        hold = length if sample.hold is None else min(sample.hold, length)
        sequence.settled = max(sequence.settled, hold)
        sequence.leased = sample.lease is not None
        sequence.call = sample
        self._pad(sequence)
        self._accept(sequence)

    def _set_sampling(self, sequence: Sequence, given: p.Sampling | None) -> None:
        old = sequence.sampling
        new = old if given is None else with_readouts(given, self.spec.top_logprobs)
        if new.programs:
            new = with_followers_by(new, len(sequence))
        if new is not old and new != old:
            longest = min(sequence.prompt_len + self.request.max_tokens, self.context.max_model_len)
            check_change(old, new, self.context, longest)
            sequence.sampling = new
            self.usage.ff_tokens += sum(len(f.prompt) for f in {*new.followers} - {*old.followers})

    def _splice(self, sequence: Sequence, splice: p.Splice, unreported: int = 0) -> None:
        """`unreported` is 1 if the last token was just sampled and is in no event yet."""
        backtrack = splice.backtrack
        if backtrack > len(sequence):
            raise ControllerError(f"cannot backtrack {backtrack} of {len(sequence)} tokens")
        if len(sequence) - backtrack < self.spec.media_end:
            last = f"the prompt's last image or other media, which ends at {self.spec.media_end}"
            raise ControllerError(f"cannot backtrack into or before {last}")
        if self.reply:
            self.reply.check(sequence, splice)
        room = max(0, self.limit(sequence) - len(sequence) + backtrack)
        tokens = splice.ff_tokens[:room]
        self.context.checks.tokens(tokens)
        if backtrack or tokens:
            sequence.splice(backtrack, tokens)
            self.usage.ff_tokens += len(tokens)
            self.context.counts["forced_tokens"] += len(tokens)
            self.context.counts["backtracked_tokens"] += backtrack
            self._emit(events.Spliced(sequence.id, backtrack - unreported, tokens, forced=True))
        if len(tokens) < len(splice.ff_tokens):
            self._finish(sequence, "length")

    def _fork(self, parent: Sequence, count: int, has_room: bool) -> None:
        config = self.context.config
        if len(self.live) + count - 1 > config.max_forks:
            limit = f"{flag('max_forks')} is {config.max_forks}"
            self._tell(parent, p.Refused(f"{len(self.live) + count - 1} live forks, but {limit}"))
        elif len(self.sequences) + count - 1 > (in_all := FORKS_IN_ALL_PER_LIVE * config.max_forks):
            limit = f"{FORKS_IN_ALL_PER_LIVE} times {flag('max_forks')}"
            self._tell(parent, p.Refused(f"a run may have {in_all} forks in all ({limit})"))
        elif not (has_room or self.context.admission.may_fork(self._share, parent, count - 1)):
            parent.call = p.Fork(count)
        else:
            self._step(parent)
            self.usage.sampled_tokens += count - 1
            self.context.counts["forks"] += count - 1
            children = [parent.child(len(self.sequences) + i, i + 1) for i in range(count - 1)]
            parent.reseed("branch 0")
            self.sequences += children
            for child in children:
                self._add(child)
                self._emit(events.Branched(child.id, parent.id))
            self.actions.append(Split([parent, *children]))

    def _probe(self, sequence: Sequence, call: p.Score | p.TopLogprobs) -> None:
        self._pad(sequence)
        continuations = call.continuations if isinstance(call, p.Score) else [[]]
        length = len(sequence.context) + max(map(len, continuations), default=0)
        if length >= self.context.max_model_len:
            self._tell(sequence, p.Refused(f"{length} tokens to score fill the model's context"))
            return
        for continuation in continuations:
            self.context.checks.tokens(continuation)
            self.usage.ff_tokens += len(continuation) + 1
        self._step(sequence)
        sequence.call = call

    def _search(self, sequence: Sequence, call: p.Beams) -> None:
        self._pad(sequence)
        self._step(sequence)
        limit = self.limit(sequence)
        check_change(p.Sampling(), call.sampling, self.context, limit)
        if not takes_drafts(call.sampling):
            raise ControllerError("beams can have neither state nor followers")
        if (length := min(call.max_tokens, limit - len(sequence))) <= 0:
            self._tell(sequence, p.Continuations([p.Beam([], 0.0, 0.0)]))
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
            self._tell(sequence, p.Refused(f"{limit}, not {len(gather.json)}"))
            return
        self._step(sequence)
        sequence.call = gather

    def _ask(self, sequence: Sequence, ask: p.Ask) -> None:
        check_json(ask.json)
        if not self.spec.can_ask:
            self._tell(sequence, p.Refused("ask needs a streamed /v1/run request", "RuntimeError"))
            return
        if not self.context.admission.begin_ask(self._share, sequence):
            limit = f"{self.context.config.max_waiting} sandboxes ({flag('max_waiting')})"
            full = f"no room for another ask: runs that wait for a client may hold {limit}"
            self._tell(sequence, p.Refused(full, "RuntimeError"))
            return
        ask_id, self._num_asks = self._num_asks, self._num_asks + 1
        self._asks[ask_id] = sequence
        sequence.call = ask
        self._emit(events.Asked(sequence.id, ask_id, ask.json))
        self.actions.append(TimeAsk(sequence, ask_id))

    def _log(self, sequence: Sequence, text: str) -> None:
        self._log_bytes += len(text.encode())
        if self._log_bytes > MAX_LOG_BYTES:
            raise ControllerError(f"a run's logs may take {MAX_LOG_BYTES} bytes")
        if self.reply:
            sequence.logs.append(text)
        self._emit(events.Logged(sequence.id, text))

    # From the engine and the client.

    def on_draws(self, sequence: Sequence, draws: list[Draw]) -> None:
        """Take draws that continue `sequence` as of its current `edits`, or one for each beam."""
        try:
            if search := self.searches.get(sequence):
                self._advance_search(sequence, search, draws)
            else:
                sequence.ahead.extend(draws)
                self._accept(sequence)
        except ControllerError as error:
            self._finish(sequence, "fail", str(error))
        self._wake(stepped=True)

    def on_probed(self, sequence: Sequence, reply: p.Scores | p.Likeliest | p.Refused) -> None:
        self._tell(sequence, reply)
        self._wake(stepped=True)

    def on_room(self, sequence: Sequence) -> None:
        """Make the forks that `sequence` has waited for."""
        fork, sequence.call = sequence.call, None
        assert isinstance(fork, p.Fork)
        self._fork(sequence, fork.count, has_room=True)
        self._wake(stepped=True)

    def on_answer(self, ask_id: int, json: bytes | None) -> bool:
        """Resume an `ask`, with `None` if it timed out. Return whether it was open."""
        sequence = self._asks.pop(ask_id, None)
        if sequence is None or sequence.finish_reason is not None:
            return False
        self.context.admission.end_ask(self._share, sequence)
        if json is None:
            limit = f"{self.context.config.ask_timeout_s:g} s ({flag('ask_timeout_s')})"
            self._tell(sequence, p.Refused(f"no answer within {limit}", "TimeoutError"))
        else:
            self._tell(sequence, p.Answered(json))
        return True

    def _advance_search(self, sequence: Sequence, search: BeamSearch, draws: list[Draw]) -> None:
        self.usage.ff_tokens += len(draws)
        search.advance(draws)
        if not search.live:
            del self.searches[sequence]
            self._tell(sequence, p.Continuations(search.finished))

    def _accept(self, sequence: Sequence) -> None:
        while sequence.ahead and isinstance(sample := sequence.call, p.Sample):
            draw = sequence.ahead.popleft()
            if not sequence.continued_by(draw):
                sequence.discard_draws()
                return
            if draw.readout.fault:
                raise ControllerError(draw.readout.fault)
            if draw.mask is not None and not p.allows(draw.mask, draw.token):
                # A sampler returns some id even when nothing is left to choose from.
                raise ControllerError("the mask and the request's own limits allow no token")
            self._append(sequence, sample, draw)

    def _append(self, sequence: Sequence, sample: p.Sample, draw: Draw) -> None:
        token = draw.token
        self._step(sequence)
        if draw.readout.step and self.spec.stack.options.logprobs is not None:
            sequence.steps[len(sequence)] = draw.readout.step
        sequence.context.append(token)
        sequence.unfed += 1
        sequence.drawn.append(draw)
        if (values := draw.readout.next_states) or (sequence.states and sequence.states.values):
            sequence.states = advanced(draw.sampling, sequence.states, len(sequence), values)
        self.context.counts["sampled_tokens"] += 1

        splice = p.splice_for(token, sample.splices) if sample.splices else None
        replaced = 1 if splice and splice.backtrack else 0
        if self.spec.run_id and not replaced:
            self._emit(events.Spliced(sequence.id, 0, [token], False, draw.readout.step))
        if splice:
            self._splice(sequence, splice, unreported=replaced)

        if self.spec.program is None:
            sequence.drawn.clear()
            sequence.settled = len(sequence)
            if not self.spec.ignore_eos and token in self.context.vocabulary.eos_ids:
                self._finish(sequence, "eos")
            elif len(sequence) >= self.limit(sequence):
                self._finish(sequence, "length")
        elif not self._lease_goes_on(sequence, sample.lease, token):
            self._deliver(sequence, splice, replaced)
        elif sample.hold is None:
            sequence.settled = len(sequence)

    def _lease_goes_on(self, sequence: Sequence, lease: p.Lease | None, token: int) -> bool:
        return (
            lease is not None
            and len(sequence.drawn) < lease.max_tokens
            and len(sequence) < self.limit(sequence)
            and not (lease.until is not None and p.allows(lease.until, token))
        )

    def _deliver(self, sequence: Sequence, splice: p.Splice | None, replaced: int) -> None:
        drawn, sequence.drawn = sequence.drawn, []
        tokens = [] if replaced else [draw.token for draw in drawn]
        sampled = p.Sampled(
            backtrack=splice.backtrack - replaced if splice else 0,
            tokens=tokens + splice.ff_tokens if splice else tokens,
            sampled=drawn[-1].token,
            steps=[draw.readout.step for draw in drawn if draw.readout.step],
        )
        self._tell(sequence, sampled)

    # Shared.

    def _wake(self, stepped: bool = False) -> None:
        """Enforce the fuel limit, and resume the sequences that can go on."""
        max_fuel = self.context.config.max_fuel
        if self.usage.cost > max_fuel:
            self.stop("aici-out-of-fuel", f"the run's cost passed {max_fuel} ({flag('max_fuel')})")
        elif 0 < (most := self.context.config.max_recomputed) < self.recomputed:
            limit = f"{most} positions again ({flag('max_recomputed')})"
            self.stop("aici-out-of-fuel", f"the run's edits computed more than {limit}")
        for sequence in self.live.values():
            if isinstance(sequence.call, _WaitOrIdle):
                self._resume(stepped)
                return

    def _resume(self, stepped: bool) -> None:
        live = list(self.live.values())
        gathered = {s.id: s.call.json for s in live if isinstance(s.call, p.Gather)}
        for sequence in live:
            match sequence.call:
                case p.WaitVars(names) if _strike_off(names, lambda name: name in self._variables):
                    self._tell(sequence, p.Resumed())
                case p.WaitForks(ids) if _strike_off(ids, lambda i: i not in self.live):
                    self._tell(sequence, p.Resumed())
                case p.Gather() if len(gathered) == len(live):
                    self._tell(sequence, p.Gathered(gathered))
        if all(isinstance(s.call, Wait) for s in live):
            self.stop("deadlock", "every fork waits for another")
        # An idle step takes no forward pass, so it keeps the pace of the forks that do work.
        # Otherwise a loop that polls a variable would burn the run's fuel at once.
        elif stepped or all(isinstance(s.call, _WaitOrIdle) for s in live):
            for sequence in live:
                if isinstance(sequence.call, p.Idle):
                    self._tell(sequence, p.Resumed())

    def _step(self, sequence: Sequence) -> None:
        self.usage.sampled_tokens += 1
        self.usage.ff_tokens += sequence.unfed
        sequence.unfed = sequence.messages = 0
        sequence.spliced = False

    def _pad(self, sequence: Sequence) -> None:
        if not sequence.context:
            sequence.context.append(self.context.pad_token)
            sequence.pad = 1

    def _add(self, sequence: Sequence) -> None:
        self.live[sequence.id] = sequence
        self.context.admission.add(self._share)

    def _finish(self, sequence: Sequence, reason: FinishReason, error: str = "") -> None:
        if self.live.pop(sequence.id, None) is None:
            return
        self.context.admission.remove(self._share, sequence)
        sequence.finish_reason = reason
        for entry, json in sequence.results.items() if reason != "abort" else ():
            own = sequence.id, json
            self._results[entry] = min(self._results.get(entry, own), own)
        # A run may go through a thousand forks, so a finished one keeps nothing large.
        self.searches.pop(sequence, None)
        sequence.call = sequence.mask = sequence.states = None
        sequence.results = {}
        sequence.sampling = p.Sampling()
        sequence.discard_draws()
        if reason == "abort" or not self.reply:
            del sequence.context[:], sequence.logs[:]
            sequence.steps.clear()
        self.error = self.error or error
        self._emit(events.Finished(sequence.id, reason, error))
        self.actions.append(End(sequence))
        if self.done and not self.error and (chosen := self.chosen) and chosen.unfit:
            chosen.finish_reason, self.error = "fail", chosen.unfit
            self._emit(events.Finished(chosen.id, "fail", self.error))

    def _tell(self, sequence: Sequence, message: p.HostMessage) -> None:
        if sequence.finish_reason is None:
            sequence.call = None
            self.actions.append(Tell(sequence, message))

    def _emit(self, event: events.Event) -> None:
        if self.spec.run_id:
            self._events.append(event)


def _strike_off(awaited: list[Any], has_come: Callable[[Any], bool]) -> bool:
    """Return whether all have come. The list shrinks, because every message leads here."""
    while awaited and has_come(awaited[-1]):
        awaited.pop()
    return not awaited

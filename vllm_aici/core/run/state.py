"""A run's sequences, how they begin and end, and what its client is told of them."""

from array import array
from collections import Counter

from msgspec import structs

from vllm_aici import protocol as p
from vllm_aici.core import events
from vllm_aici.core.actions import Action, End, Tell
from vllm_aici.core.admission import Share
from vllm_aici.core.beams import BeamSearch
from vllm_aici.core.context import Context
from vllm_aici.core.drafts.drafter import Drafter
from vllm_aici.core.drafts.sources import Source
from vllm_aici.core.events import FinishReason, Outcome, Report, RunSpec, Usage
from vllm_aici.core.reply import Reply
from vllm_aici.core.restrictions import Restrictions
from vllm_aici.core.sampling import with_readouts
from vllm_aici.core.sequence import Sequence, Tokens
from vllm_aici.core.variables import Variables
from vllm_aici.errors import ControllerError


class RunState:
    def __init__(
        self, context: Context, spec: RunSpec, prompt: Tokens, request: p.RequestInfo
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
        first.sampling = with_readouts(first.sampling, spec, request)
        if spec.prediction:
            first.drafter.requested = Source(spec.prediction, len(prompt))
        self.sequences = [first]
        self.live: dict[int, Sequence] = {}
        self.searches: dict[Sequence, BeamSearch] = {}  # of those that have called `Beams`

        self.share = Share()
        self.variables = Variables()
        # For each entry, the lowest finished fork's, with its id.
        self._results: dict[int, tuple[int, bytes]] = {}
        self.warnings: dict[str, None] = {}
        self._events: list = []
        self.micros: Counter[int] = Counter()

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
        return min(self.reply_end(sequence) + sequence.overrun, self.context.max_model_len - lead)

    def reply_end(self, sequence: Sequence) -> int:
        """Where the request's `max_tokens` are used up. Only private tokens lie past it."""
        return sequence.prompt_len + sequence.given.total + self.request.max_tokens

    def stop(self, reason: FinishReason, error: str = "") -> None:
        if not self.live and not self.done:
            self.add(self.sequences[0])
        for sequence in list(self.live.values()):
            self.finish(sequence, reason, error)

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
        return Outcome([results.get(entry) for entry in entries], list(self.warnings), logs)

    def report(self) -> Report:
        if self.spec.stack.preset:
            self._events = self._linear_events()
            self.micros = Counter({0: self.micros.total()} if self.micros else {})
        outcome = self.outcome() if self.done else Outcome()
        report = Report(self._events, dict(self.micros), self.usage, self.done, outcome)
        self._events = []
        self.micros.clear()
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

    def count_step(self, sequence: Sequence) -> None:
        self.usage.sampled_tokens += 1
        self.usage.ff_tokens += sequence.unfed
        sequence.unfed = sequence.messages = 0
        sequence.spliced = False

    def add(self, sequence: Sequence) -> None:
        self.live[sequence.id] = sequence
        self.context.admission.add(self.share)

    def finish(self, sequence: Sequence, reason: FinishReason, error: str = "") -> None:
        if self.live.pop(sequence.id, None) is None:
            return
        self.context.admission.remove(self.share, sequence)
        if (excess := len(sequence) - self.reply_end(sequence)) > 0:
            sequence.splice(excess, [])
            self.emit(events.Spliced(sequence.id, excess, [], forced=True))
        sequence.finish_reason = reason
        for entry, json in sequence.results.items() if reason != "abort" else ():
            own = sequence.id, json
            self._results[entry] = min(self._results.get(entry, own), own)
        # A run may go through a thousand forks, so a finished one keeps nothing large.
        self.searches.pop(sequence, None)
        sequence.call = sequence.mask = sequence.states = None
        sequence.results, sequence.drafter = {}, Drafter()
        sequence.sampling = p.Sampling()
        sequence.discard_draws()
        if reason == "abort" or not self.reply:
            del sequence.context[:], sequence.logs[:]
            sequence.steps.clear()
        self.error = self.error or error
        self.emit(events.Finished(sequence.id, reason, error))
        self.actions.append(End(sequence))
        if self.done and not self.error and (chosen := self.chosen) and chosen.unfit:
            chosen.finish_reason, self.error = "fail", chosen.unfit
            self.emit(events.Finished(chosen.id, "fail", self.error))

    def tell(self, sequence: Sequence, message: p.HostMessage) -> None:
        if sequence.finish_reason is None:
            sequence.call, sequence.has_searched = None, isinstance(message, p.Continuations)
            self.actions.append(Tell(sequence, message))

    def emit(self, event: events.Event) -> None:
        if self.spec.run_id:
            self._events.append(event)

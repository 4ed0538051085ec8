"""The state machine that carries out a `Generate`, for every language. It does no I/O.

    while not isinstance(action := generation.next(), Stop):
        send the `Splice` or the `Sample` to the host, and pass a `Sample`'s reply to `take`

Tokens come from the constraint (forced), or from the model, singly or by the lease. Wherever they
come from, `_take` sees them one at a time, and a lease ends at every token that might begin a stop
or a banned text. So the result does not depend on how they arrived.

When a check finds a fault, the machine goes back and rules that text out. Where nothing else can
follow, it goes back further. It never goes back over a token that it has let the host stream.

A *detour* is a run of private draws that only inform the machine: how likely a failed text was
(`retries`), or what a cut one would have become (`tails`).
"""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from vllm_aici.generation import tails
from vllm_aici.generation.checks import Check, Fault
from vllm_aici.generation.constraints import Constraint
from vllm_aici.generation.exclusions import Exclusions, Node
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.output import Output
from vllm_aici.generation.planner import Planner
from vllm_aici.generation.retries import Retries
from vllm_aici.generation.stops import Reason, Stop
from vllm_aici.generation.writing import Detour, Writing
from vllm_aici.protocol import Layout, Sample, Sampled, Splice, allows
from vllm_aici.vocabulary import Vocabulary

# Given the output so far, a mask to use in place of the machine's own, or `None` to keep that.
Guide = Callable[[Output], bytes | None]

# The reasons for which a text ends while the model would go on with it.
_CUTS = "stop_at", "stop_regex", "max_tokens", "max_bytes", "max_words"
_MAX_REWRITTEN_TAILS = 8
_UNDECIDED = "the end of the text was dropped: it was cut where it could still have become banned"


class Generation:
    def __init__(
        self,
        vocabulary: Vocabulary,
        generate: Generate,
        constraint: Constraint | None = None,
        checks: Iterable[Check] = (),
        guide: Guide | None = None,
    ) -> None:
        """A `constraint` that is already made stands in for `generate.source`."""
        if generate.source is not None:
            constraint = generate.source.make(vocabulary, generate.lead)
        self._writing = writing = Writing(vocabulary, generate, constraint, checks)
        self.constraint, self.output, self.bans = constraint, writing.output, writing.bans
        self.warnings: list[str] = list(getattr(constraint, "warnings", ()))
        self.stop: Stop | None = None
        self._vocabulary = vocabulary
        self._generate = generate
        self._guide = guide
        self._planner = Planner(writing)
        self._retries = Retries(writing)
        self._detour: Detour | None = None
        self._due: Sample | None = None  # to be sent once the sequence holds the output
        self._drafts: Sequence[int] = ()
        self._rewinds_seen: int | None = None  # when the last `Sample` was made
        self._is_replayable = constraint is None or writing.matcher is not None
        self._has_asked = False
        self._faults_told = 0
        self._is_out_of_room = False
        self._rewritten_tails = 0
        self._uncut = generate.room  # tokens. The one that a stop splits is spelled anew

    def next(self) -> Splice | Sample | Stop:
        """What has to happen now. It takes a `Splice` to be applied."""
        while self._due is None and self.stop is None:
            self._advance()
        is_over = self.stop is not None and not self._is_out_of_room
        if splice := self.output.catch_up(self._writing.ending if is_over else []):
            if splice.backtrack and self._faults_told < self._retries.count:
                self._faults_told = self._retries.count
                reason = self._retries.reason[:200].encode(errors="replace").decode()
                return replace(splice, reason=reason, keeps_seed=self._retries.is_late_mask)
            return splice
        if self._due is not None:
            return self._due
        assert self.stop is not None
        return self.stop if is_over else Sample(at_limit=True)

    def take(self, sampled: Sampled) -> None:
        """Take the host's reply to the last `Sample`."""
        due, self._due, self._drafts = self._due, None, sampled.drafts
        self.output.sent += sampled.tokens
        if due and due.private:
            self._go_on_detour(sampled)
            return
        if self._detour or self.stop:
            return
        if due and due.lease and due.hold is None and not sampled.retold:
            self._writing.settle(len(self.output.sent) - 1)
        # A watch's repair comes in place of a draw, and has only kept to a constraint of its own.
        self._take_all(sampled.tokens, may_stray=due is not None and sampled.retold)

    def end(self) -> bool:
        """End here as EOS would, but with no token. If a check objects, go back and say so."""
        self._due, eos = None, self._vocabulary.eos_ids[0]
        self._finish(Stop("eos", self.complete, eos), eos)
        return self.stop is not None

    def revise(self, count: int, tokens: list[int]) -> None:
        """Keep the first `count` tokens, which must still be held, and go on with `tokens`.

        Like `refuse`, it is for a check outside the machine, and works after a `Stop` too.
        """
        kept = self._reopen(count)
        tokens = self.output.tokens[kept:count] + tokens
        self._writing.go_back(kept)
        self._take_all(tokens)

    def refuse(self, first: int, end: int, reason: str = "a watch") -> None:
        """Rule out `output.tokens[first:end]`, as after any fault. If that is empty, ending is."""
        writing, output = self._writing, self.output
        end = min(end, self._reopen(first, end))
        first, last = min(first, end), None
        if first == end:
            last = self._vocabulary.eos_ids[0]
        elif not self._vocabulary.token_bytes(output.tokens[end - 1]):
            last, end = output.tokens[end - 1], end - 1
        writing.go_back(end)
        fault = Fault(output.length_of(first), len(output.text) + (last is not None), reason)
        self._detour = self._retries.rule_out(fault, last, first)

    def relent(self) -> None:
        """After a `DeadEnd`: allow again all that was ruled out."""
        self._writing.exclusions = Exclusions(self._vocabulary)

    def _reopen(self, count: int, end: int | None = None) -> int:
        """Return how many tokens up to `end`, or else `count`, are as the checks saw them."""
        writing = self._writing
        if count < writing.consumed and not writing.can_roll_back:
            raise RuntimeError("the text cannot be taken back, as its constraint cannot roll back")
        kept = min(count if end is None else end, self._uncut)
        writing.settled, self._uncut = min(writing.settled, count, kept), self._generate.room
        self.stop, self._due, self._detour, self._drafts = None, None, None, ()
        self._is_out_of_room, writing.was_reopened = False, True
        return kept

    @property
    def complete(self) -> bool:
        return self._writing.complete

    # What to do next.

    def _advance(self) -> None:
        writing, output = self._writing, self.output
        if self._detour:
            self._go_on_detour(None)
        elif not output.owed and self.constraint and self.constraint.eos_forced():
            self._finish(Stop("constraint", True))
        elif writing.tokens_left == 0:
            self._finish_at_limit("max_tokens")
        elif len(output.text) == self._generate.max_bytes:
            self._finish_at_limit("max_bytes")
        elif writing.room_left == 0:
            self._finish_at_limit("max_tokens", is_out_of_room=True)
        elif node := writing.retraced:
            self._retrace(node)
        elif forced := writing.forced():
            self._drafts = ()
            self._take_all(forced)
        else:
            guided = self._guide and self._guide(output)
            self._ask(self._planner.sample(guided or writing.mask(), bool(guided), self._drafts))

    def _retrace(self, node: Node) -> None:
        """The text so far is that of one that failed, so it goes on one token at a time."""
        writing, self._drafts = self._writing, ()
        self._detour = self._retries.weigh_respelling(node)
        if self._detour:
            return
        mask = (self._guide and self._guide(self.output)) or writing.mask()
        allowed, forced = node.narrow(int.from_bytes(mask, "little")), writing.forced()[:1]
        if not allowed:
            self._retries.leave_dead_end()
        elif forced and allowed >> forced[0] & 1:
            self._take_all(forced)
        else:
            # This way may prove to be a dead end too, so nothing more is let go.
            mask, hold = self._vocabulary.mask_from(allowed), self._generate.start + writing.settled
            sampling, is_last = self._retries.sampling_at(node), writing.tokens_left == 1
            self._ask(Sample(mask, sampling=sampling, hold=hold, edit_likely=is_last))

    def _ask(self, sample: Sample) -> None:
        writing, hold = self._writing, sample.hold
        held_from = len(self.output.tokens) if hold is None else hold - self._generate.start
        if self._rewinds_seen == writing.rewinds and held_from >= writing.settled:
            sample = replace(sample, continues=self._is_replayable)
        if not self._has_asked:
            layout = Layout(getattr(self.constraint, "examples", b""), len(self.output.tokens))
            sample, self._has_asked = replace(sample, layout=layout), True
        self._due, self._rewinds_seen = sample, None if writing.retraced else writing.rewinds
        writing.settle(held_from)

    def _go_on_detour(self, sampled: Sampled | None) -> None:
        detour, self._drafts = self._detour, ()
        assert detour is not None
        try:
            self._due = detour.send(sampled) if sampled else next(detour)
        except StopIteration:
            if self._detour is detour:  # else it has led to another
                self._detour = None

    # Taking a token.

    def _take_all(self, tokens: list[int], may_stray: bool = False) -> None:
        """With `may_stray`, the text is drawn anew from the first that the constraint forbids."""
        writing = self._writing
        for token in tokens:
            is_full = writing.tokens_left == 0 or writing.room_left == 0
            if is_full or not self._take(token, may_stray):
                self._drafts = ()
                return

    def _take(self, token: int, may_stray: bool) -> bool:
        """Add a token to the output. Return whether the generation simply goes on."""
        writing, output, generate = self._writing, self.output, self._generate
        is_stop_id = token in generate.stop_ids
        if token in writing.eos_ids:
            self._finish(Stop("eos", self.complete, token), token)
            if self.stop and not writing.ending and (generate.keep_stop or not is_stop_id):
                output.append(token)
        elif (
            self.constraint is not None
            and writing.may_close
            and (token == writing.ending[0] or not self.constraint.token_allowed(token))
        ):
            closer = generate.followed_by.decode(errors="replace")
            self._finish(Stop("followed_by", True, closer), token)
        elif is_stop_id and not generate.keep_stop and not output.owed:
            self._finish(Stop("stop_at", self.complete, token), token)
        elif generate.max_bytes is not None and output.passes_bytes(token, generate.max_bytes):
            self._finish_at_limit("max_bytes", token)
        elif generate.max_words is not None and output.passes_words(token, generate.max_words):
            self._finish_at_limit("max_words", token)
        elif not may_stray or self.constraint is None or self.constraint.token_allowed(token):
            return self._append(token)
        return False

    def _append(self, token: int) -> bool:
        writing, output, generate = self._writing, self.output, self._generate
        writing.append(token)
        match = writing.stops.find(output.text) if writing.stops.searches else None
        cuts = match and (not generate.keep_stop or match.reason == "followed_by")
        length = match.start if match and cuts else None
        if writing.checks and not self._passes(writing.checks, length):
            return False
        # A constraint that cannot go back must not see a last token that a ban would object to.
        is_last = not writing.can_roll_back and 0 in (writing.tokens_left, writing.room_left)
        if is_last and not self._passes(self.bans, length, final=True):
            return False
        writing.consume(token)
        is_stop = token in generate.stop_ids or (generate.until and allows(generate.until, token))
        if is_stop and output.count:
            self._finish(Stop("stop_at", self.complete, token))
        elif match:
            stop = Stop(match.reason, self.complete, match.text.decode(errors="replace"))
            self._finish(stop, length=length)
        else:
            return True
        return False

    def _passes(
        self,
        checks: Iterable[Check],
        length: int | None,
        final: bool = False,
        last: int | None = None,
    ) -> bool:
        """Inspect the text, or its first `length` bytes, and go back if there is a fault."""
        text = self.output.text if length is None else self.output.text[:length]
        for check in checks:
            if len(text) < len(self.output.text):  # a stop or a limit cuts what it has seen
                check.rewind(len(text))
            if fault := check.inspect(text, final):
                self._detour = self._retries.rule_out(fault, last)
                return False
        return True

    # Ending.

    def _finish_at_limit(
        self, reason: Reason, token: int | None = None, is_out_of_room: bool = False
    ) -> None:
        output, closer = self.output, b"" if is_out_of_room else self._writing.closer
        # No token will spell the rest of the lead now, and a begun closer is about to be forced.
        begun = (n for n in range(len(closer) - 1, 0, -1) if output.text.endswith(closer[:n]))
        length = 0 if output.owed else len(output.text) - next(begun, 0)
        if self._generate.whole_characters:
            length = min(length, output.whole_length)
        is_cut = output.owed or length < len(output.text)
        stop = Stop(reason, self.constraint is not None and self.constraint.eos_allowed())
        self._finish(stop, token, length if is_cut else None, is_out_of_room)

    def _finish(
        self,
        stop: Stop,
        token: int | None = None,
        length: int | None = None,
        is_out_of_room: bool = False,
    ) -> None:
        """End with the text, or its first `length` bytes, unless a check objects.

        `token` ends it without being part of it.
        """
        writing = self._writing
        if not self._passes(writing.checks if stop.complete else self.bans, length, True, token):
            return
        end = len(self.output.text) if length is None else length
        # A special token ends the text for the model too.
        is_cut = stop.reason in _CUTS and not (
            isinstance(stop.match, int) and not self._vocabulary.token_bytes(stop.match)
        )
        if is_cut and self._generate.looks_ahead and tails.is_undecided(writing, end):
            self._detour = self._decide_tail(stop, token, length, is_out_of_room)
        else:
            self._stop_at(stop, length, is_out_of_room)

    def _decide_tail(
        self, stop: Stop, token: int | None, length: int | None, is_out_of_room: bool
    ) -> Detour:
        writing, output = self._writing, self.output
        end = len(output.text) if length is None else length
        is_last = self._generate.is_last or is_out_of_room
        innocent, fault = yield from tails.look_ahead(writing, end, token)
        if innocent < end:
            # A program that goes on is not served by a broken constraint, or by no text at all.
            is_useless = self.constraint or output.length_of(output.tokens_before(innocent)) <= 0
            may_rewrite = fault and not is_last and len(output.tokens) > writing.floor
            if (
                fault
                and may_rewrite
                and is_useless
                and self._rewritten_tails < _MAX_REWRITTEN_TAILS
            ):
                self._rewritten_tails += 1
                self._retries.rule_out(fault._replace(end=len(output.text) + 1))
                return
            if not fault:
                self.warnings.append(_UNDECIDED)
            length = tails.drop(writing, innocent)
            # It names no match, since the text now ends before that.
            stop = Stop(stop.reason, stop.complete and self.constraint is None)
        self._stop_at(stop, length, is_out_of_room)

    def _stop_at(self, stop: Stop, length: int | None, is_out_of_room: bool) -> None:
        self.stop, self._is_out_of_room = stop, is_out_of_room
        if length is not None:
            self._uncut = self.output.tokens_before(length)
            self.output.cut(length)

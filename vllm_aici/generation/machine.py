"""The state machine that carries out a `Generate`, for every language. It does no I/O.

    while not isinstance(action := generation.next(), Stop):
        send the `Splice` or the `Sample` to the host, and pass a `Sample`'s reply to `take`

Tokens come from the constraint (forced), or from the model, singly or by the lease. Wherever they
come from, `_take` sees them one at a time, and a lease ends at every token that might begin a stop
or a banned text. So the result does not depend on how they arrived.

When a check finds a fault, the machine goes back and rules that text out. Where nothing else can
follow, it goes back further. It never goes back over a token that it has let the host stream.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from vllm_aici import isolation
from vllm_aici.generation.bans import BanCheck
from vllm_aici.generation.checks import Check, Fault
from vllm_aici.generation.compiled import NO_SEQUEL, Sequel
from vllm_aici.generation.constraints import ChooseConstraint, Constraint, mask_of, matcher_of
from vllm_aici.generation.drafts import mask_drafts
from vllm_aici.generation.exclusions import Exclusions
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.matcher import Matcher
from vllm_aici.generation.output import Output
from vllm_aici.generation.stops import Reason, Stop, Stops
from vllm_aici.protocol import Lease, Sample, Sampled, Splice, allows, foreseen
from vllm_aici.vocabulary import Vocabulary

_PARTIAL_TOKENS = 3  # the most that an unfinished character can span
_MAX_CONSTRAINED_LEASE = 32  # the constraint takes them all in one turn

# Given the output so far, a mask to use in place of the machine's own, or `None` to keep that.
Guide = Callable[[Output], bytes | None]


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
        self.constraint = constraint
        self.warnings: list[str] = list(getattr(constraint, "warnings", ()))
        self.output = Output(vocabulary, generate.lead)
        self.bans = [BanCheck(ban) for ban in generate.bans]
        self.stop: Stop | None = None
        self._vocabulary = vocabulary
        self._generate = generate
        self._guide = guide
        closer = b"" if constraint else generate.followed_by
        self._stops = Stops(generate.stop_texts, generate.stop_regex, closer)
        self._may_cut = self._stops.spans_tokens and (not generate.keep_stop or bool(closer))
        # A user's constraint need not have more than AICI's five methods.
        self._rules: list[Check] = [*getattr(constraint, "checks", list)(), *checks]
        self._checks: list[Check] = [*self.bans, *self._rules]
        self._exclusions = Exclusions(vocabulary)
        self._written: list[int] = []  # what the sequence holds
        self._in_sync = True
        self._due: Sample | None = None
        self._settled = 0  # tokens that cannot be taken back
        self._consumed = 0  # tokens that the constraint has seen
        self._leased_freely = False
        self._matcher = matcher_of(constraint) if self._may_lease else None
        self._drafts: Sequence[int] = ()

    def next(self) -> Splice | Sample | Stop:
        """What has to happen now. It takes a `Splice` to be applied."""
        while self._due is None and not self._finish_if_due():
            if forced := self._forced():
                self._in_sync = False
                self._take_all(forced)
                if len(self.output.tokens) > self._generate.room and (splice := self._catch_up()):
                    return splice
            else:
                self._due = self._sample()
        if splice := self._catch_up():
            return splice
        if self._due is None:
            assert self.stop is not None
            return self.stop
        self._settle(self._due)
        return self._due

    def take(self, sampled: Sampled) -> None:
        """Take the host's reply to the last `Sample`."""
        tokens, self._due, self._drafts = sampled.tokens, None, sampled.drafts
        self._written += tokens
        if self._leased_freely:
            self._settled = len(self._written) - 1
        self._take_all(tokens)

    def end(self) -> bool:
        """End here as EOS would, but with no token. If a check objects, go back and say so."""
        self._due, eos = None, self._vocabulary.eos_ids[0]
        return self._finish(Stop("eos", self.complete, eos), eos)

    @property
    def complete(self) -> bool:
        return self.constraint is None or self.constraint.eos_allowed()

    # What to do next.

    def _finish_if_due(self) -> bool:
        while self.stop is None:
            if not self.output.owed and self.constraint and self.constraint.eos_forced():
                self._finish(Stop("constraint", True))
            elif self._tokens_left() == 0:
                self._finish_at_limit("max_tokens")
            elif len(self.output.text) == self._generate.max_bytes:
                self._finish_at_limit("max_bytes")
            else:
                return False
        return True

    def _tokens_left(self) -> int | None:
        limit = self._generate.max_tokens
        return None if limit is None else max(0, limit - self.output.count)

    def _forced(self) -> list[int]:
        if self.constraint is None or not self._generate.fast_forward or self._near_a_fault():
            return []
        return getattr(self.constraint, "forced_tokens", list)()

    def _near_a_fault(self) -> bool:
        return bool(self._exclusions) and self._exclusions.lie_ahead(self.output.spelled())

    def _sample(self) -> Sample | None:
        """`None` if no token can come next, and the machine has gone back instead."""
        output, generate, left = self.output, self._generate, self._tokens_left()
        lease, edit_likely, hold = None, left == 1, self._hold()
        if len(output.tokens) >= generate.room:  # the host ends the fork, whatever the mask
            return Sample(bytes(len(self._free_mask)), hold=self._position(hold))
        sequel = NO_SEQUEL
        if self._guide and (guided := self._guide(output)):
            mask = guided
        elif self.constraint is not None:
            mask = mask_of(self.constraint, self._vocabulary)
            if self._may_close(self.constraint):
                mask = self._with_closers(mask)
            elif self._matcher and not self._near_a_fault():
                lease = self._lease_for(self._matcher, left)
                if generate.fast_forward and not lease:
                    sequel = self._matcher.sequel()
            if lease and lease.drafts and hold is None:
                hold = len(output.tokens)  # a value that has a check may begin among them
            if isinstance(self.constraint, ChooseConstraint) and generate.fast_forward:
                edit_likely = edit_likely or self.constraint.decided_next()
                sequel = Sequel(is_last=self.constraint.ends_next())
        elif output.owed:
            mask = self._vocabulary.tokens_that_may_begin(output.owed)
        else:
            mask = self._free_mask
            if self._may_lease and not self._rules:
                lease = self._lease(left, generate.room)
                edit_likely |= not (self._stops.spans_tokens or self.bans or generate.until)
        if self._near_a_fault():
            allowed = self._exclusions.narrow(output.spelled(), int.from_bytes(mask, "little"))
            if not allowed:
                self._leave_dead_end()
                return None
            # This way may prove to be a dead end too, so nothing more is let go.
            mask = allowed.to_bytes(len(mask), "little")
            sampling, hold = generate.sampling, self._position(self._settled)
            if generate.retry_temperature is not None:
                sampling = replace(sampling, temperature=generate.retry_temperature)
            return Sample(mask, sampling=sampling, hold=hold, edit_likely=edit_likely)
        then = self._foreseen(sequel, lease, left)
        return Sample(
            mask,
            sampling=generate.sampling,
            lease=lease,
            hold=self._position(hold),
            edit_likely=edit_likely or bool(then),
            reads_drafts=bool(self._matcher),
            then=foreseen(then),
            end_likely=sequel.is_last,
        )

    def _position(self, count: int | None) -> int | None:
        """Where in the sequence the output's first `count` tokens end."""
        return None if count is None else self._generate.start + count

    def _foreseen(self, sequel: Sequel, lease: Lease | None, left: int | None) -> Sequence[int]:
        if left == (lease.max_tokens if lease else 1):
            return self._ending
        if lease or (left is not None and len(sequel.forced) >= left):
            return ()
        if not sequel.is_last:
            return sequel.forced
        # Nothing says that more will be sampled, unless text is to follow.
        return self._ending and [*sequel.forced, *self._ending]

    def _hold(self) -> int | None:
        output = self.output
        offset = len(output.text)
        for check in self._checks:
            offset = min(offset, check.pending_from)
        if self._may_cut:
            # Going back to that offset would reopen the stops that had begun there.
            offset = self._stops.pending_from(offset)
        if self._generate.whole_characters:
            left = self._tokens_left()
            if left is not None and left <= _PARTIAL_TOKENS:
                offset = min(offset, output.whole_length)
        return output.tokens_before(offset) if offset < len(output.text) else None

    @property
    def _may_lease(self) -> bool:
        """Any token can pass a limit on bytes or words."""
        return self._generate.max_bytes is None and self._generate.max_words is None

    def _lease(self, left: int | None, most: int) -> Lease:
        length = len(self.output.text)
        pending = [self._stops.pending_from(length), *(ban.pending_from for ban in self.bans)]
        if self._until is None or min(pending) < length:
            return Lease(1)
        room = min(most, self._generate.room - len(self.output.tokens))
        if left is not None and self._generate.whole_characters:
            left -= _PARTIAL_TOKENS
        return Lease(max(1, room if left is None else min(left, room)), self._until)

    def _lease_for(self, matcher: Matcher, left: int | None) -> Lease | None:
        if stretch := matcher.stretch:
            # The last token is drawn alone, so that the engine foresees the edit after it.
            lease = self._lease(left and left - 1, min(stretch.tokens, _MAX_CONSTRAINED_LEASE))
            if lease.max_tokens > 1 and lease.until is not None:
                return Lease(lease.max_tokens, _union(lease.until, stretch.enders), steers=True)
        if not (self._drafts and self._in_sync):
            return None
        drafts = mask_drafts(self._vocabulary, self._generate, matcher, self._drafts)
        lease = self._lease(left, 1 + len(drafts))
        return Lease(lease.max_tokens, lease.until, steers=True, drafts=drafts)

    @cached_property
    def _until(self) -> bytes | None:
        """The tokens after which the text must be looked at; `None` for all."""
        vocabulary, until = self._vocabulary, self._vocabulary.eos_mask
        if self._generate.stop_ids:
            until = _union(until, vocabulary.mask_of(self._generate.stop_ids))
        if self._generate.until:
            until = _union(until, self._generate.until)
        bits = 0
        for search in (*self._stops.searches, *(s for ban in self.bans for s in ban.searches)):
            if (openers := search.openers(vocabulary)) is None:
                return None
            bits |= openers
        return _union(until, vocabulary.mask_from(bits)) if bits else until

    @cached_property
    def _free_mask(self) -> bytes:
        mask = self._generate.mask or self._vocabulary.text_mask
        ids = self._generate.stop_ids  # they may be special tokens
        return _union(mask, self._vocabulary.mask_of(ids)) if ids else mask

    def _with_closers(self, mask: bytes) -> bytes:
        closers = self._vocabulary.tokens_that_may_begin(self._generate.followed_by)
        return _union(_union(mask, closers), self._vocabulary.mask_of(self._ending[:1]))

    def _may_close(self, constraint: Constraint) -> bool:
        return bool(self._ending) and not self.output.owed and constraint.eos_allowed()

    @cached_property
    def _ending(self) -> list[int]:
        closer = self._generate.followed_by
        return self._vocabulary.tokenize(closer) if closer else []

    def _settle(self, sample: Sample) -> None:
        hold = sample.hold
        held_from = len(self.output.tokens) if hold is None else hold - self._generate.start
        self._settled = max(self._settled, held_from)
        self._leased_freely = sample.lease is not None and hold is None
        if self._exclusions:
            self._exclusions.settle(self.output.spelled(self._settled))

    def _catch_up(self) -> Splice | None:
        """The smallest edit that makes the sequence hold the output."""
        if self._in_sync:
            return None
        self._in_sync = True
        wanted = self.output.tokens + self._ending if self.stop else self.output.tokens
        written = self._written
        same = min(len(written), len(wanted))
        if written[:same] != wanted[:same]:
            same = next(i for i in range(same) if written[i] != wanted[i])
        backtrack, written[same:] = len(written) - same, wanted[same:]
        return Splice(backtrack, wanted[same:]) if backtrack or wanted[same:] else None

    # Taking a token.

    def _take_all(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._tokens_left() == 0 or not self._take(token):
                self._in_sync = False
                return

    def _take(self, token: int) -> bool:
        """Add a token to the output. Return whether the generation simply goes on."""
        output, constraint, generate = self.output, self.constraint, self._generate
        is_stop_id = token in generate.stop_ids
        if token in self._vocabulary.eos_ids:
            keep = not self._ending and (generate.keep_stop or not is_stop_id)
            if self._finish(Stop("eos", self.complete, token), token) and keep:
                output.append(token)
        elif (
            constraint is not None
            and self._may_close(constraint)
            and (token == self._ending[0] or not constraint.token_allowed(token))
        ):
            closer = generate.followed_by.decode(errors="replace")
            self._finish(Stop("followed_by", True, closer), token)
        elif is_stop_id and not generate.keep_stop and not output.owed:
            self._finish(Stop("stop_at", self.complete, token), token)
        elif generate.max_bytes is not None and output.passes_bytes(token, generate.max_bytes):
            self._finish_at_limit("max_bytes", token)
        elif generate.max_words is not None and output.passes_words(token, generate.max_words):
            self._finish_at_limit("max_words", token)
        else:
            return self._append(token)
        return False

    def _append(self, token: int) -> bool:
        output, generate = self.output, self._generate
        output.append(token)
        text = bytes(output.text) if self._checks or self._stops.searches else b""
        match = self._stops.find(text) if self._stops.searches else None
        cuts = match and (not generate.keep_stop or match.reason == "followed_by")
        kept = text[: match.start] if match and cuts else text
        if self._checks and not self._passes(self._checks, kept):
            return False
        # The host ends the fork when the room is used up, and nobody looks at the text again.
        is_last = self.bans and (len(output.tokens) == generate.room or self._tokens_left() == 0)
        if is_last and not self._passes(self.bans, kept, final=True):
            return False
        if self.constraint is not None:
            self.constraint.append_token(token)
        self._consumed += 1
        is_stop = token in generate.stop_ids or (generate.until and allows(generate.until, token))
        if is_stop and output.count:
            self._finish(Stop("stop_at", self.complete, token))
        elif match:
            stop = Stop(match.reason, self.complete, match.text.decode(errors="replace"))
            if self._finish(stop, text=kept) and cuts:
                output.cut(match.start)
        else:
            return True
        return False

    def _finish_at_limit(self, reason: Reason, token: int | None = None) -> None:
        output, closer = self.output, b"" if self.constraint else self._generate.followed_by
        # No token will spell the rest of the lead now, and a begun closer is about to be forced.
        begun = (n for n in range(len(closer) - 1, 0, -1) if output.text.endswith(closer[:n]))
        length = 0 if output.owed else len(output.text) - next(begun, 0)
        if self._generate.whole_characters:
            length = min(length, output.whole_length)
        stop = Stop(reason, self.constraint is not None and self.constraint.eos_allowed())
        finished = self._finish(stop, token, bytes(output.text[:length]))
        if finished and (output.owed or length < len(output.text)):
            output.cut(length)

    def _finish(self, stop: Stop, token: int | None = None, text: bytes | None = None) -> bool:
        """End with `text`, unless a check objects. `token` ends it without being in the output."""
        text = bytes(self.output.text) if text is None else text
        checks = self._checks if stop.complete else self.bans
        if self._passes(checks, text, final=True, last=token):
            self.stop, self._in_sync = stop, False
        return self.stop is not None

    # Going back.

    def _passes(
        self, checks: Iterable[Check], text: bytes, final: bool = False, last: int | None = None
    ) -> bool:
        for check in checks:
            if len(text) < len(self.output.text):  # a stop or a limit cuts what it has seen
                check.rewind(len(text))
            if fault := check.inspect(text, final):
                self._rule_out(fault, last)
                return False
        return True

    def _rule_out(self, fault: Fault, last: int | None) -> None:
        """`last` is the token that led to the fault, if that is not the output's last."""
        output, exclusions = self.output, self._exclusions
        exclusions.reason = fault.reason
        tokens = output.tokens if last is None else [*output.tokens, last]
        if len(tokens) <= self._floor:
            raise RuntimeError(f"no text can be written here, because of {fault.reason}")
        first = min(output.tokens_before(fault.start), len(tokens) - 1)
        may_avoid = fault.avoid and fault.start >= 0 and first >= self._floor
        # Another first token leads to other words. A masked last one would leave most of this one.
        if not (may_avoid and exclusions.avoid(output.spelled(first), tokens[first])):
            exclusions.exclude(output.spelled(len(tokens) - 1), tokens[-1])
            if fault.end <= len(output.text):
                exclusions.doom(self._generate.lead + output.text[: fault.end])
        self._go_back(max(first, self._floor))

    def _leave_dead_end(self) -> None:
        length = len(self.output.text)
        self._rule_out(Fault(length, length, self._exclusions.reason), None)

    @property
    def _floor(self) -> int:
        """How many tokens must stay."""
        if self.constraint is None or getattr(self.constraint, "can_roll_back", False):
            return self._settled
        return max(self._settled, self._consumed)

    def _go_back(self, position: int) -> None:
        if self._consumed > position:
            if self.constraint is not None:
                self.constraint.rollback(self._consumed - position)
            self._consumed = position
        self.output.keep(position)
        self._in_sync = False
        self._stops.rewind(len(self.output.text))
        for check in self._checks:
            check.rewind(len(self.output.text))


@isolation.salted_cache(32)
def _union(first: bytes, second: bytes) -> bytes:
    bits = int.from_bytes(first, "little") | int.from_bytes(second, "little")
    return bits.to_bytes(len(first), "little")

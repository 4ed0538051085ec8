"""What a generation asks of the model next: the mask, how long it lasts, and what stays held."""

from collections.abc import Sequence
from functools import cached_property

from vllm_aici.generation.constraints import ChooseConstraint
from vllm_aici.generation.drafts import mask_drafts
from vllm_aici.generation.finders import beyond_ascii
from vllm_aici.generation.matcher import Matcher
from vllm_aici.generation.writing import Writing, union
from vllm_aici.protocol import Lease, Sample, foreseen

_PARTIAL_TOKENS = 3  # the most that an unfinished character can span
_MAX_CONSTRAINED_LEASE = 32  # the constraint takes them all in one turn
# This near the limit, a lease ends at each token that could leave a character unfinished.
_LAST_STRETCH = 32


class Planner:
    def __init__(self, writing: Writing) -> None:
        self._writing = writing
        generate = writing.generate
        # Any token can pass a limit on bytes or words.
        self._may_lease = generate.max_bytes is None and generate.max_words is None
        # A matcher's leases and drafts know no other end than EOS.
        is_plain = self._may_lease and len(writing.eos_ids) == len(writing.vocabulary.eos_ids)
        self._matcher = writing.matcher if is_plain else None
        is_cut = not generate.keep_stop or bool(writing.closer)
        self._may_cut = writing.stops.spans_tokens and is_cut

    def sample(self, mask: bytes, is_guided: bool, drafts: Sequence[int]) -> Sample:
        """A mask that `is_guided` holds for one token. `drafts` are what the engine expects."""
        writing = self._writing
        constraint, generate, left = writing.constraint, writing.generate, writing.tokens_left
        lease, edit_likely, held = None, left == 1, self._held_from()
        if is_guided:
            pass
        elif constraint is not None:
            if self._matcher and not writing.may_close:
                lease = self._lease_for(self._matcher, left, drafts)
            if lease and lease.drafts and held is None:
                held = len(writing.output.tokens)  # a value that has a check may begin among them
            if isinstance(constraint, ChooseConstraint) and generate.fast_forward:
                edit_likely = edit_likely or constraint.decided_next()
        elif self._may_lease and not writing.rules and not writing.output.owed:
            lease = self._lease(left, generate.room)
            edit_likely |= not (writing.stops.spans_tokens or writing.bans or generate.until)
        then = writing.ending if left == (lease.max_tokens if lease else 1) else ()
        return Sample(
            mask,
            sampling=generate.sampling,
            lease=lease,
            hold=None if held is None else generate.start + held,
            edit_likely=edit_likely or bool(then),
            reads_drafts=bool(self._matcher),
            then=foreseen(then),
        )

    def _held_from(self) -> int | None:
        """How many tokens may be streamed; `None` for all."""
        writing = self._writing
        output = writing.output
        offset = len(output.text)
        for rule in writing.rules:
            offset = min(offset, rule.pending_from)
        # Going back to an offset would reopen the banned texts and stops that had begun there.
        if writing.bans:
            offset = min(min(ban.pending_from, ban.pending_at(offset)) for ban in writing.bans)
        if self._may_cut:
            offset = writing.stops.pending_from(offset)
        if writing.generate.whole_characters and self._to_the_limit <= _PARTIAL_TOKENS:
            offset = min(offset, output.whole_length)
        return output.tokens_before(offset) if offset < len(output.text) else None

    @property
    def _to_the_limit(self) -> int:
        left, room = self._writing.tokens_left, self._writing.room_left
        return room if left is None else min(left, room)

    def _lease(self, left: int | None, most: int) -> Lease:
        """It ends at each token that might begin a stop or a banned text."""
        writing, until = self._writing, self._until
        length = len(writing.output.text)
        pending = [writing.stops.pending_from(length), *(ban.pending_from for ban in writing.bans)]
        if until is None or min(pending) < length:
            return Lease(1)
        most = min(most, writing.room_left, most if left is None else left)
        if writing.generate.whole_characters:
            if self._to_the_limit > _LAST_STRETCH:
                most = min(most, self._to_the_limit - _PARTIAL_TOKENS)
            else:
                until = union(until, writing.vocabulary.mask_from(beyond_ascii(writing.vocabulary)))
        return Lease(max(1, most), until)

    def _lease_for(self, matcher: Matcher, left: int | None, drafts: Sequence[int]) -> Lease | None:
        writing = self._writing
        masked = (
            mask_drafts(writing.vocabulary, writing.generate, matcher, drafts) if drafts else ()
        )
        # Drafts come first, since they can go on past the end of a stretch.
        if not masked and (stretch := matcher.stretch):
            # The last token is drawn alone, so that the engine foresees the edit after it.
            lease = self._lease(left and left - 1, min(stretch.tokens, _MAX_CONSTRAINED_LEASE))
            if lease.max_tokens > 1 and lease.until is not None:
                return Lease(lease.max_tokens, union(lease.until, stretch.enders), steers=True)
        if not drafts:
            return None
        lease = self._lease(left, 1 + len(masked))
        return Lease(lease.max_tokens, lease.until, steers=True, drafts=masked)

    @cached_property
    def _until(self) -> bytes | None:
        """The tokens after which the text must be looked at; `None` for all."""
        writing = self._writing
        vocabulary, generate, until = (
            writing.vocabulary,
            writing.generate,
            writing.vocabulary.eos_mask,
        )
        if generate.stop_ids:
            until = union(until, vocabulary.mask_of(generate.stop_ids))
        if generate.until:
            until = union(until, generate.until)
        bits = 0
        for search in (*writing.stops.searches, *(s for ban in writing.bans for s in ban.searches)):
            if (openers := search.openers(vocabulary)) is None:
                return None
            bits |= openers
        return union(until, vocabulary.mask_from(bits)) if bits else until

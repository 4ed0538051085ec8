"""One call of `gen_tokens`.

Tokens come from the constraint (forced), or from the model, singly or by the lease. Wherever they
come from, `_take` sees them one at a time, and a lease ends at every token that might end the
generation. So the result does not depend on how they arrived.
"""

import re
from functools import cached_property

from msgspec import Struct

from vllm_aici.controller.api.output import Output
from vllm_aici.controller.api.steps import allowed_by
from vllm_aici.controller.api.stops import Reason, Stop, Stops
from vllm_aici.controller.api.tokens import Token, TokenSet
from vllm_aici.controller.session import Session
from vllm_aici.generation.constraints import ChooseConstraint, Constraint
from vllm_aici.protocol import Lease, Sampling

# A lease whose tokens may yet be cut is streamed only when it ends, so it is kept short.
HELD_LEASE_TOKENS = 16
_WORD_START = re.compile(rb"(?<=\s)\S")


class Limits(Struct, frozen=True):
    max_tokens: int | None
    max_bytes: int | None
    max_words: int | None


class Generation:
    def __init__(
        self,
        session: Session,
        *,
        lead: bytes,
        constraint: Constraint | None,
        stops: Stops,
        limits: Limits,
        keep_stop: bool,
        followed_by: bytes,
        fast_forward: bool,
        sampling: Sampling,
    ) -> None:
        self._session = session
        self._vocabulary = session.vocabulary
        self._constraint = constraint
        self._stops = stops
        self._limits = limits
        self._keep_stop = keep_stop
        self._followed_by = followed_by
        self._fast_forward = fast_forward
        self._sampling = sampling
        self._start = len(session.tokens)
        self._words = 0
        self._may_cut = stops.spans_tokens and (
            not keep_stop or bool(followed_by and not constraint)
        )
        self.output = Output(self._vocabulary, lead)

    def run(self) -> Stop:
        stop = None
        while stop is None:
            stop = self._advance()
        # The sequence may hold a token that was refused or cut, or lack forced ones.
        ending = self._vocabulary.tokenize(self._followed_by) if self._followed_by else []
        self._session.replace_from(self._start, self.output.tokens + ending)
        return stop

    def _advance(self) -> Stop | None:
        output, constraint = self.output, self._constraint
        if not output.owed and constraint is not None and constraint.eos_forced():
            return Stop("constraint", True)
        if self._tokens_left() == 0:
            return self._limited("max_tokens")
        if len(output.text) == self._limits.max_bytes:
            return self._limited("max_bytes")
        taken = len(output.tokens)
        forced = self._forced()
        for token in forced or self._sample():
            if stop := self._take(token):
                return stop
            if self._tokens_left() == 0:
                break
        if forced:
            self._session.splice(0, output.tokens[taken:])
        return None

    def _tokens_left(self) -> int | None:
        limit = self._limits.max_tokens
        return None if limit is None else max(0, limit - self.output.count)

    def _forced(self) -> list[Token]:
        if self._constraint is None or not self._fast_forward:
            return []
        forced_tokens = getattr(self._constraint, "forced_tokens", None)
        return forced_tokens() if forced_tokens else []

    def _sample(self) -> list[Token]:
        output, left = self.output, self._tokens_left()
        lease, edit_likely = None, left == 1
        if self._constraint is not None:
            mask = self._constrained_mask(self._constraint)
            if isinstance(self._constraint, ChooseConstraint) and self._fast_forward:
                edit_likely = edit_likely or _decided_next(self._constraint)
        elif output.owed:
            mask = self._vocabulary.tokens_that_may_begin(output.owed)
        else:
            mask = self._free_mask
            # Any token can pass a limit on bytes or words.
            if left != 1 and self._limits.max_bytes is None and self._limits.max_words is None:
                length = left or max(1, self._session.tokens_left())
                lease = Lease(
                    min(length, HELD_LEASE_TOKENS) if self._may_cut else length, self._until
                )
                edit_likely = not self._stops.spans_tokens
        hold = (
            self._start + output.tokens_before(self._stops.pending_from) if self._may_cut else None
        )
        return self._session.sample(
            mask, sampling=self._sampling, lease=lease, hold=hold, edit_likely=edit_likely
        ).tokens

    @cached_property
    def _until(self) -> bytes:
        return self._stops.until()

    @cached_property
    def _free_mask(self) -> bytes:
        if not self._stops.ids:
            return self._vocabulary.text_mask
        allowed = TokenSet()
        allowed.add_mask(self._vocabulary.text_mask)
        for token in self._stops.ids:  # they may be special tokens
            allowed[token] = True
        return bytes(allowed.bits)

    def _constrained_mask(self, constraint: Constraint) -> bytes:
        allowed = allowed_by(constraint)
        if self._may_close(constraint):
            allowed.add_mask(self._closers)
        return bytes(allowed.bits)

    def _may_close(self, constraint: Constraint) -> bool:
        return bool(self._followed_by) and not self.output.owed and constraint.eos_allowed()

    @cached_property
    def _closers(self) -> bytes:
        """The tokens by which the model can pick `followed_by`."""
        closers = TokenSet()
        closers.add_mask(self._vocabulary.tokens_that_may_begin(self._followed_by))
        closers[self._first_closer] = True
        return bytes(closers.bits)

    @cached_property
    def _first_closer(self) -> Token:
        return self._vocabulary.tokenize(self._followed_by)[0]

    def _take(self, token: Token) -> Stop | None:
        """Add a token to the output, unless it is refused. Return what it ends, if anything."""
        output, constraint = self.output, self._constraint
        if token in self._vocabulary.eos_ids:
            complete = self._complete()
            if not self._followed_by and (self._keep_stop or token not in self._stops.ids):
                output.append(token)
            return Stop("eos", complete, token)
        if (
            constraint is not None
            and self._may_close(constraint)
            and (token == self._first_closer or not constraint.token_allowed(token))
        ):
            return Stop("followed_by", True, self._followed_by.decode(errors="replace"))
        if token in self._stops.ids and not self._keep_stop and not output.owed:
            return Stop("stop_at", self._complete(), token)
        if reason := self._limit_passed_by(output.piece(token)):
            return self._limited(reason)

        output.append(token)
        if constraint is not None:
            constraint.append_token(token)
        if token in self._stops.ids and output.count:
            return Stop("stop_at", self._complete(), token)
        if self._stops.watches_text and (match := self._stops.search(output.text)):
            if not self._keep_stop or match.reason == "followed_by":
                output.cut(match.start)
            return Stop(match.reason, self._complete(), match.text.decode(errors="replace"))
        return None

    def _limit_passed_by(self, piece: bytes) -> Reason | None:
        text, limits = self.output.text, self._limits
        if limits.max_bytes is not None:
            # A character that cannot be finished within the limit is not begun.
            size = len(text) + len(piece) + _bytes_missing(text[-3:] + piece)
            if size > limits.max_bytes:
                return "max_bytes"
        if limits.max_words is not None:
            self._words += len(_WORD_START.findall((text[-1:] or b" ") + piece))
            if self._words > limits.max_words:
                return "max_words"
        return None

    def _limited(self, reason: Reason) -> Stop:
        if self.output.owed:  # no token will spell the rest of the lead now
            self.output.cut(0)
        return Stop(reason, self._constraint is not None and self._constraint.eos_allowed())

    def _complete(self) -> bool:
        return self._constraint is None or self._constraint.eos_allowed()


def _bytes_missing(text: bytearray) -> int:
    """How many bytes the last UTF-8 character still lacks."""
    for present, byte in enumerate(reversed(text[-3:]), 1):
        if not 0x80 <= byte < 0xC0:  # the character's first byte, which tells its length
            return max(0, 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0) - present)
    return 0


def _decided_next(choice: ChooseConstraint) -> bool:
    """Whether one more token leaves a single option, so that the rest is forced."""
    following = [tuple(option[choice.ptr : choice.ptr + 1]) for option in choice.options]
    return len(set(following)) == len(following)

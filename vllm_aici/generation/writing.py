"""A generation's text, with all that must move with it when it grows or goes back."""

from collections.abc import Generator, Iterable

from vllm_aici import isolation
from vllm_aici.generation.bans import BanCheck
from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import Constraint, JsonConstraint, mask_of, matcher_of
from vllm_aici.generation.exclusions import Exclusions, Node
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.output import Output
from vllm_aici.generation.schema import decoys
from vllm_aici.generation.stops import Stops
from vllm_aici.protocol import Sample, Sampled
from vllm_aici.vocabulary import Vocabulary

#: Draws that only inform the machine. Their tokens are held back, and then removed.
Detour = Generator[Sample, Sampled, None]


class Writing:
    def __init__(
        self,
        vocabulary: Vocabulary,
        generate: Generate,
        constraint: Constraint | None,
        checks: Iterable[Check],
    ) -> None:
        self.vocabulary = vocabulary
        self.generate = generate
        self.constraint = constraint
        self.output = Output(vocabulary, generate.lead)
        # Without a constraint, the text that is to follow is a stop like any other.
        self.closer = b"" if constraint else generate.followed_by
        self.ending = vocabulary.tokenize(generate.followed_by) if generate.followed_by else []
        texts = sorted(generate.stop_texts, key=len, reverse=True)  # a cut leaves none of any
        self.stops = Stops(texts, generate.stop_regex, self.closer)
        source = generate.source
        kind = source.arguments[0] if source and source.kind == "format" else None
        # Under a request's own format, its stop tokens end the text only where EOS could.
        self.eos_ids = (*vocabulary.eos_ids, *(generate.stop_ids if kind else ()))
        is_json = kind == "json" or isinstance(constraint, JsonConstraint)
        self.bans = [BanCheck(ban, is_json) for ban in generate.bans]
        # A user's constraint need not have more than AICI's five methods.
        self.rules: list[Check] = [*getattr(constraint, "checks", list)(), *checks]
        # Only after `checks` does a constraint know that it may have decoys.
        self.matcher = matcher_of(constraint)
        self.can_roll_back = constraint is None or getattr(constraint, "can_roll_back", False)
        self.checks: list[Check] = [*self.bans, *self.rules]
        self.exclusions = Exclusions(vocabulary)
        self.settled = 0  # tokens that the host may have streamed
        self.consumed = 0  # tokens that the constraint has seen
        self.rewinds = 0
        self.was_reopened = False  # a check outside has gone back past `settled`, and may again

    @property
    def complete(self) -> bool:
        return self.constraint is None or self.constraint.eos_allowed()

    @property
    def may_close(self) -> bool:
        """Whether the text that is to follow a constraint's may begin here."""
        if self.constraint is None or not self.ending or self.output.owed:
            return False
        return self.constraint.eos_allowed()

    @property
    def tokens_left(self) -> int | None:
        """Under the generation's own limit."""
        limit = self.generate.max_tokens
        return None if limit is None else max(0, limit - self.output.count)

    @property
    def room_left(self) -> int:
        """Under the request's limit."""
        return max(0, self.generate.room - len(self.output.tokens))

    @property
    def floor(self) -> int:
        """How many tokens must stay."""
        return self.settled if self.can_roll_back else max(self.settled, self.consumed)

    @property
    def retraced(self) -> Node | None:
        """What is ruled out here, if a text that failed began as the output does."""
        return self.exclusions.at(len(self.output.tokens))

    def forced(self) -> list[int]:
        tell = getattr(self.constraint, "forced_tokens", None)
        forced: list[int] = tell() if tell and self.generate.fast_forward else []
        if not forced and self.matcher and self.rules:
            return decoys.due_end(self.vocabulary, self.matcher.allowed())
        return forced or []

    def mask(self, constrained: bool = True) -> bytes:
        """The tokens that the constraint, or else the instruction, allows next."""
        vocabulary, generate = self.vocabulary, self.generate
        if self.constraint is not None and constrained:
            mask = mask_of(self.constraint, vocabulary)
            if len(self.eos_ids) > len(vocabulary.eos_ids):
                stops = vocabulary.mask_of(generate.stop_ids)
                mask = union(mask, stops) if self.complete else _without(mask, stops)
            if not self.may_close:
                return mask
            closers = vocabulary.tokens_that_may_begin(generate.followed_by)
            return union(union(mask, closers), vocabulary.mask_of(self.ending[:1]))
        if self.output.owed:
            return vocabulary.tokens_that_may_begin(self.output.owed)
        mask = generate.mask or vocabulary.text_mask
        # They may be special tokens.
        return union(mask, vocabulary.mask_of(generate.stop_ids)) if generate.stop_ids else mask

    def private_sample(self, mask: bytes) -> Sample:
        hold = self.generate.start + self.settled
        return Sample(mask, sampling=self.generate.sampling, hold=hold, private=True)

    def append(self, token: int) -> None:
        """The constraint sees it only after `consume`, as a check may yet object."""
        self.exclusions.follow(len(self.output.tokens), token)
        self.output.append(token)

    def consume(self, token: int) -> None:
        if self.constraint is not None:
            self.constraint.append_token(token)
        self.consumed += 1

    def settle(self, count: int) -> None:
        if count > self.settled:
            if not self.was_reopened:
                self.exclusions.forget(range(self.settled, count))
            self.settled = count

    def go_back(self, count: int) -> None:
        """Keep the first `count` tokens."""
        if self.consumed > count:
            if self.constraint is not None and self.can_roll_back:
                self.constraint.rollback(self.consumed - count)
            self.consumed = count
        self.rewinds += 1
        # One more, for a token that ended the text without being part of it.
        self.exclusions.forget(range(count + 1, len(self.output.tokens) + 2))
        self.output.keep(count)
        self.stops.rewind(len(self.output.text))
        for check in self.checks:
            check.rewind(len(self.output.text))


@isolation.salted_cache(32)
def union(first: bytes, second: bytes) -> bytes:
    bits = int.from_bytes(first, "little") | int.from_bytes(second, "little")
    return bits.to_bytes(len(first), "little")


def _without(first: bytes, second: bytes) -> bytes:
    """`first` itself if nothing would be left, as where a grammar needs one of `second`."""
    bits = int.from_bytes(first, "little") & ~int.from_bytes(second, "little")
    return bits.to_bytes(len(first), "little") if bits else first

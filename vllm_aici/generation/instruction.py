"""What one generation is to do, as plain data, so that any process can carry it out."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from vllm_aici.generation import constraints, formats
from vllm_aici.protocol import Sampling
from vllm_aici.vocabulary import Vocabulary

KINDS: dict[str, Callable[..., constraints.Constraint]] = {
    "regex": constraints.RegexConstraint,
    "yacc": constraints.CfgConstraint,
    "substring": constraints.SubStrConstraint,
    "options": constraints.ChooseConstraint,
    "json": constraints.JsonConstraint,
    "lark": constraints.LarkConstraint,
    "gbnf": constraints.GbnfConstraint,
    "one_of": constraints.OneOfConstraint,
    "format": formats.format_constraint,
}


class Source(Struct, frozen=True):
    """A constraint that is yet to be made: one of `KINDS`, and what follows the vocabulary."""

    kind: str
    arguments: tuple[Any, ...]

    def make(self, vocabulary: Vocabulary, prefix: bytes) -> constraints.Constraint:
        return KINDS[self.kind](vocabulary, *self.arguments, prefix=prefix)


class Ban(Struct, frozen=True):
    phrases: tuple[bytes, ...] = ()
    regexes: tuple[str, ...] = ()
    ignore_case: bool = False
    before: bytes = b""  # the text since the ban began. A match may start there, but not end
    secret: bool = False  # errors do not say what matched


class Generate(Struct, frozen=True):
    source: Source | None = None
    fast_forward: bool = True
    mask: bytes | None = None  # in place of ordinary text and EOS, where there is no constraint
    lead: bytes = b""  # what `heal` removed, and the tokens must spell first

    stop_texts: tuple[bytes, ...] = ()
    stop_ids: tuple[int, ...] = ()
    stop_regex: Any = None  # `str` or `bytes`, a union that msgspec does not decode
    until: bytes | None = None  # a mask of further tokens that end it, and are kept
    keep_stop: bool = True
    followed_by: bytes = b""

    max_tokens: int | None = None
    max_bytes: int | None = None
    max_words: int | None = None
    whole_characters: bool = False  # `max_tokens` does not cut one in half
    start: int = 0  # the position in the sequence of its first token
    room: int = 1 << 30  # the tokens that the request has left. The host ends the fork there

    sampling: Sampling = Sampling()
    bans: tuple[Ban, ...] = ()
    # Where a limit or a stop cuts what could become banned text, draw on to see whether it would.
    looks_ahead: bool = True
    is_last: bool = False  # no generation follows it, so it may drop all of its text as banned
    retry_temperature: float | None = None  # for as long as the text retraces one that failed

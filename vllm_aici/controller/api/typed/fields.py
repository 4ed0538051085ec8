"""The fields of the last structured generation, and how sure the model was of each."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, zip_longest
from typing import Any

from msgspec import Struct

from vllm_aici.controller.session import Generated, current
from vllm_aici.generation.schema.scanner import values
from vllm_aici.vocabulary import Vocabulary


class Field(Struct, frozen=True):
    text: str  # as it was written: a string keeps its quotes and escapes
    logprob: float | None  # `None` if its tokens were not tracked
    probability: float | None


def last_fields() -> dict[str, Field]:
    """For the last JSON, each value by its JSON Pointer. For Lark, the named captures.

    There are none if the last generation was of another kind.

    The log probability is the sum over the tokens that the model chose for the field's content.
    Tokens that were forced, or that only open or close it, do not count.
    """
    session = current()
    last, vocabulary = session.last_structured, session.vocabulary
    if last is None:
        return {}
    text = vocabulary.detokenize(last.tokens)[len(last.lead) :]
    sizes = (len(vocabulary.token_bytes(token)) for token in last.tokens)
    starts = list(accumulate(sizes, initial=-len(last.lead)))

    def field(start: int, end: int, contents: list[tuple[int, int]]) -> Field:
        shown = text[start:end].decode(errors="replace")
        if last.logprobs is None:
            return Field(shown, None, None)
        tokens = {
            index
            for low, high in contents
            for index in range(bisect_right(starts, low) - 1, bisect_left(starts, high))
        }
        logprob = math.fsum(last.logprobs.get(index, 0) for index in tokens)
        return Field(shown, logprob, math.exp(logprob))

    if last.source.kind != "json":
        return {name: field(*span, [span]) for name, span in _captures(last, vocabulary, text)}
    found = sorted(values(text), key=lambda value: value.start)
    # An empty string, array or object has nothing else to show that it was chosen.
    contents = [
        (v.start + quoted, v.end - quoted)
        for v, following in zip_longest(found, found[1:])
        if following is None or following.start >= v.end
        for quoted in [text[v.start] == ord('"') and v.end - v.start > 2]
    ]

    def within(start: int, end: int) -> list[tuple[int, int]]:
        return contents[bisect_left(contents, (start,)) : bisect_left(contents, (end,))]

    return {v.pointer: field(v.start, v.end, within(v.start, v.end)) for v in found}


def _captures(
    last: Generated, vocabulary: Vocabulary, text: bytes
) -> Iterator[tuple[str, tuple[int, int]]]:
    """A capture comes with no offset, so the tokens are replayed to see where each appears."""
    constraint: Any = last.source.make(vocabulary, last.lead)
    seen, length = 0, -len(last.lead)
    for token in last.tokens:
        constraint.append_token(token)
        length += len(vocabulary.token_bytes(token))
        constraint.eos_allowed()
        captures = constraint.captures()
        for name, data in captures[seen:]:
            start = text.rfind(data, 0, length)
            yield name, (start, start + len(data))
        seen = len(captures)

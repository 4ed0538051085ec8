"""Masks for the tokens of a draft, whether the host guessed them or the engine's own drafter."""

from collections.abc import Iterable
from contextlib import suppress

from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.matcher import Matcher
from vllm_aici.generation.schema import decoys
from vllm_aici.protocol import Draft
from vllm_aici.vocabulary import Vocabulary


def mask_drafts(
    vocabulary: Vocabulary, generate: Generate, matcher: Matcher, tokens: Iterable[int]
) -> tuple[Draft, ...]:
    """The first of `tokens`, for as long as each is allowed and a plain draw would follow it."""
    drafts: list[Draft] = []
    eos_ids = vocabulary.eos_ids
    # The model may never go this way, so a limit of the grammar that lies there is no fault yet.
    with suppress(RuntimeError), matcher.trying():
        for token in tokens:
            if token >= vocabulary.size or token in eos_ids or not matcher.accepts(token):
                break
            matcher.consume(token)
            if generate.fast_forward and matcher.forced_tokens():
                break
            allowed = matcher.allowed()
            if matcher.is_complete() and (generate.followed_by or allowed.size <= len(eos_ids)):
                break
            if not allowed.size or decoys.due_end(vocabulary, allowed):
                break
            drafts.append(Draft(token, allowed.mask))
    return tuple(drafts)

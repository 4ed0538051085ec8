"""Positions in the sequence, and ways back to them."""

import itertools
import math

from vllm_aici.controller.api.tokens import Token, detokenize
from vllm_aici.controller.checks import check_count
from vllm_aici.controller.session import Position, current, ready


class Label(Position):
    """The current end of the sequence. Before the first `await` that is 0, ahead of the prompt.

    On the OpenAI endpoints, text after a label is held back while the program references it.
    """

    def __init__(self) -> None:
        session = current()
        self.ptr = len(session.tokens)
        # After `heal`, a label can lie inside a token: this many bytes past `ptr`.
        self.lead = detokenize(session.healed)
        session.add_label(self)

    def tokens_since(self) -> list[Token]:
        return current().tokens[self.ptr :]

    def text_since(self) -> str:
        return detokenize(self.tokens_since())[len(self.lead) :].decode(errors="replace")

    def logprob_since(self) -> float:
        """The summed log probability of the tokens sampled since. It needs `track`."""
        session = current()
        if self.ptr < session.tracked_from:
            raise RuntimeError(
                "logprob_since needs track(logprobs=True) before the tokens are sampled"
            )
        since = itertools.takewhile(lambda entry: entry[0] >= self.ptr, reversed(session.logprobs))
        return math.fsum(logprob for _, logprob in since)


async def backtrack(n: int) -> None:
    """Remove the last `n` tokens."""
    session = await ready()
    session.undo_heal()
    session.splice(check_count("n", n), [])


def commit(keep: int = 0) -> None:
    """Let all but the last `keep` tokens be streamed, whatever labels there are.

    Kept tokens, and those after them, are held back until the next `commit`.
    """
    current().commit(check_count("keep", keep))


async def heal() -> None:
    """Remove the last token or two, and make the next generation start with their bytes.

    The model can then pick a token that spans the boundary, as it would have in training.
    """
    session = await ready()
    vocabulary, tokens = session.vocabulary, session.tokens
    # The model needs one token to go on from, and a special token has no bytes to spell.
    first = max(1, len(tokens) - 2)
    if session.settled > len(session.prompt):
        first = max(first, session.settled)  # a client may already have the text before it
    pieces = [vocabulary.detokenize([token]) for token in tokens[first:]]
    if session.healed or not pieces or not pieces[-1]:
        return
    count = (
        len(pieces) if all(pieces) and any(vocabulary.tokens_starting_with(b"".join(pieces))) else 1
    )
    position = len(tokens) - count
    for label in session.live_labels():
        if position < label.ptr <= len(tokens):
            label.lead = vocabulary.detokenize(tokens[position : label.ptr]) + label.lead
            label.ptr = position
            session.add_label(label)
    session.healed = tokens[position:]
    session.splice(count, [], heal=True)

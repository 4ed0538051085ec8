"""Positions in the sequence, and ways back to them."""

import itertools
import math

from vllm_aici.controller.api.tokens import Token, detokenize, tokenize
from vllm_aici.controller.checks import as_bytes, check_count
from vllm_aici.controller.session import Position, current, ready
from vllm_aici.protocol import Step


class Label(Position):
    """The current end of the sequence. Before the first `await` that is 0, ahead of the prompt.

    On the OpenAI endpoints, text after a label is held back while the program references it.
    """

    def __init__(self) -> None:
        session = current()
        # After `heal`, a label can lie inside a token, some bytes past the last whole one.
        super().__init__(len(session.tokens), session.lead)
        session.add_label(self)

    def tokens_since(self) -> list[Token]:
        return current().tokens[self.ptr :]

    def text_since(self) -> str:
        return detokenize(self.tokens_since())[len(self.lead) :].decode(errors="replace")

    def steps_since(self) -> list[Step]:
        """A `Step` for each token sampled since that still stands. It needs `track`."""
        return self._steps("steps_since")

    def logprob_since(self) -> float:
        """The summed log probability of the tokens sampled since. It needs `track`."""
        return math.fsum(step.logprob for step in self._steps("logprob_since"))

    def _steps(self, caller: str) -> list[Step]:
        session = current()
        if self.ptr < session.tracked_from:
            raise RuntimeError(f"{caller} needs track(logprobs=True) before the tokens are sampled")
        return [step for _, step in session.steps_since(self.ptr)]


async def backtrack(n: int) -> None:
    """Remove the last `n` tokens."""
    session = await ready()
    session.undo_heal()
    session.splice(check_count("n", n), [])


async def replace(start: Label, end: Label, text: str | bytes, *, special: bool = False) -> None:
    """Put `text` in place of what stands between two labels, and keep what follows.

    The model reads what follows again. Labels keep to their text, and those inside go to `end`.
    """
    session = await ready()
    session.undo_heal()
    if not (isinstance(start, Label) and isinstance(end, Label)):
        raise TypeError("replace takes two labels, then the text")
    first, last = start.ptr, end.ptr
    if not (first, len(start.lead)) <= (last, len(end.lead)) or last > len(session.tokens):
        raise ValueError("`start` must not lie after `end`, nor `end` past the sequence's end")
    new, kept = tokenize(start.lead + as_bytes("text", text), special), session.tokens[last:]
    if end.lead:  # it lies inside a token
        size = next(n for n in itertools.count() if len(detokenize(kept[:n])) >= len(end.lead))
        rest = detokenize(kept[:size])[len(end.lead) :]
        kept[:size] = session.vocabulary.tokenize(rest, special=False)
    growth = first + len(new) + len(kept) - len(session.tokens)
    session.splice(len(session.tokens) - first, new + kept)
    for label in set(session.live_labels()) - {start}:
        if label is end or first < label.ptr <= last:
            label.ptr, label.lead = first + len(new), b""
        elif label.ptr > last:
            label.ptr += growth
        session.add_label(label)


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
    session.heal(count)

"""Deciding the end of a text that a limit or a stop has cut where it could still become banned.

"jane@acme." matches no ban on addresses, but gives one away. So the model writes on in private,
until the bans can tell what the tail would have become.
"""

from collections.abc import Generator

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.writing import Writing
from vllm_aici.protocol import MAX_OVERRUN, Sample, Sampled


def is_undecided(writing: Writing, length: int) -> bool:
    """Whether a banned text may have begun in the first `length` bytes."""
    return length > 0 and any(ban.pending_from < length for ban in writing.bans)


def look_ahead(
    writing: Writing, length: int, token: int | None
) -> Generator[Sample, Sampled, tuple[int, Fault | None]]:
    """Return how many of the first `length` bytes are innocent, and the fault if one was seen.

    `token` is the next, if it is drawn already. A tail that is still undecided after `MAX_OVERRUN`
    tokens, or at the end of the model's context, is not innocent.
    """
    output = writing.output
    count, innocent, fault = len(output.tokens), length, None
    # A constraint that cannot go back must not see these tokens.
    constraint = writing.constraint if writing.can_roll_back else None
    is_over = False
    while True:
        for ban in writing.bans:
            while found := ban.inspect(output.text, is_over, before=innocent):
                innocent, fault = found.start, found
        if is_over or not is_undecided(writing, innocent):
            break
        if constraint and constraint.eos_forced():
            is_over = True
            continue
        if token is None and len(output.tokens) - count < MAX_OVERRUN:
            sampled = yield writing.private_sample(writing.mask(constrained=bool(constraint)))
            token = next(iter(sampled.tokens), None)
        if token is None:
            innocent = min(innocent, *(ban.pending_from for ban in writing.bans))
            break
        is_over = token in writing.eos_ids
        is_over |= bool(constraint and not constraint.token_allowed(token))  # `followed_by` begins
        if not is_over:
            writing.append(token)
            if constraint:
                writing.consume(token)
        token = None
    writing.go_back(count)
    for ban in writing.bans:
        ban.rewind(max(0, innocent - 1))  # what it found out by then was about the tail alone
    return max(0, innocent), fault


def drop(writing: Writing, length: int) -> int:
    """Go back to the last token that ends within `length` bytes. Return the length of the text.

    The new end can itself make a match, as of `cat\\b` in "cats", and then goes too.
    """
    output = writing.output
    while True:
        count = max(output.tokens_before(length), writing.settled)
        writing.go_back(count)
        faults = filter(None, (ban.inspect(output.text, final=True) for ban in writing.bans))
        if count == writing.settled or not output.text or not (fault := next(faults, None)):
            return len(output.text)
        length = min(max(0, fault.start), len(output.text) - 1)

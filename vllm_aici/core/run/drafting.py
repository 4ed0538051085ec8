"""From a guess to the draft of a pass: the tokens that are worth a position, and their masks."""

from contextlib import suppress
from itertools import takewhile

from vllm_aici import protocol as p
from vllm_aici.core.drafts.drafter import Piece
from vllm_aici.core.drafts.price import Price
from vllm_aici.core.drafts.sources import Source, common_length
from vllm_aici.core.run.state import RunState
from vllm_aici.core.sequence import Sequence
from vllm_aici.logits.analysis import takes_drafts
from vllm_aici.vocabulary import Vocabulary


def lay_out(run: RunState, sequence: Sequence, given: p.Layout) -> None:
    drafter, layout = sequence.drafter, None
    if given.examples:
        layout = run.context.layouts.get(run.request.cache_salt, given.examples, drafter.allowance)
    drafter.lay_out(layout, max(0, len(sequence.context) - given.written))


def predict(sequence: Sequence, message: p.Predict) -> None:
    sequence.drafter.given = Source(message.text, len(sequence.context)) if message.text else None
    sequence.drafter.copies = message.copies


def count(run: RunState, sequence: Sequence, drafted: int, accepted: int) -> None:
    """A pass has tried a draft."""
    usage, counts = run.usage, run.context.counts
    usage.drafted += drafted
    usage.accepted += accepted
    counts["drafted_tokens"] += drafted
    counts["accepted_tokens"] += accepted
    if sequence.drafter.follows_request:
        usage.rejected_prediction += drafted  # until the sequence takes them


def take(run: RunState, sequence: Sequence) -> None:
    """The sequence is about to take a token that a draft had guessed."""
    if sequence.drafter.follows_request:
        run.usage.accepted_prediction += 1
        run.usage.rejected_prediction -= 1
        sequence.predicted.add(len(sequence))


def guess(run: RunState, sequence: Sequence, price: Price) -> list[int]:
    """The tokens that will probably follow the sequence, as far as they are worth their price."""
    drafter, vocabulary = sequence.drafter, run.context.vocabulary
    if drafter.is_idle or not price.most or not takes_drafts(sequence.sampling):
        return []
    # The draw after the last draft token needs room too.
    most = min(price.most, run.limit(sequence) - len(sequence) - 1)
    pieces = drafter.guess(sequence.context, vocabulary)
    tokens, gain = _worth_trying(pieces, vocabulary, price.least_chance, most)
    return tokens if gain >= price.least_gain else []


def _worth_trying(
    pieces: list[Piece], vocabulary: Vocabulary, least: float, most: int
) -> tuple[list[int], float]:
    """The tokens whose chance is at least `least`, and how many of them will probably be kept."""
    tokens: list[int] = []
    chance, gain = 1.0, 0.0
    with suppress(ValueError):  # the vocabulary cannot spell it
        for piece in pieces:
            if chance * (each := piece.chance) < least:
                break
            if not piece.text:
                chance *= each
            for token in vocabulary.tokenize(piece.text, special=False):
                if len(tokens) >= most or (chance := chance * each) < least:
                    return tokens, gain
                tokens.append(token)
                gain += chance
    return tokens, gain


def draft_for(run: RunState, sequence: Sequence, in_flight: int = 0) -> list[int]:
    """The tokens to put behind the sequence and its draws in flight. See `masks_after`."""
    call = sequence.call
    if call is None and sequence.heeds_guesses:  # the masks are needed only once the pass is over
        return sequence.guess[in_flight:]
    if in_flight and type(call) is p.Sample and call.layout and call.reads_drafts:
        # A text's first token brings the guess to its controller, in time for the masks.
        return guess(run, sequence, run.context.price)[in_flight:]
    if type(call) is not p.Sample or call.lease is None or not run.context.price.most:
        return []
    if call.lease.drafts is None:
        tokens = guess(run, sequence, run.context.price)
    else:  # the controller was told of the guess, and has given a mask for each token
        tokens = [draft.token for draft in sequence.path] if takes_drafts(sequence.sampling) else []
    room = min(call.lease.max_tokens - len(sequence.drawn), run.limit(sequence) - len(sequence))
    return tokens[in_flight : len(masks_after(sequence, tokens[: room - 1]))]


def masks_after(sequence: Sequence, tokens: list[int]) -> list[bytes | None]:
    """The mask after each of `tokens`, for as long as the sequence may go that way."""
    lease = sequence.call.lease if type(sequence.call) is p.Sample else None
    if lease and lease.drafts is not None:
        length = common_length([draft.token for draft in sequence.path], tokens)
        return [draft.mask for draft in sequence.path[:length]]
    if lease is None and sequence.steered:
        return []
    mask, ends = sequence.mask, lease.until if lease and lease.steers else None

    def keeps_mask(token: int) -> bool:
        return (mask is None or p.allows(mask, token)) and not (ends and p.allows(ends, token))

    return [mask for _ in takewhile(keeps_mask, tokens)]

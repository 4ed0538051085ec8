"""Searching with several sequences at once: beams, and populations of forks."""

import math
import random
from collections.abc import Callable

from vllm_aici import isolation, protocol
from vllm_aici.controller.api.bans import is_banned
from vllm_aici.controller.api.forks import cancel, fork, gather, self_seq_id, wait_forks
from vllm_aici.controller.api.request import warn
from vllm_aici.controller.checks import check_count, check_number
from vllm_aici.controller.session import Periodic, current, ready
from vllm_aici.logits.analysis import takes_drafts
from vllm_aici.protocol import MAX_BEAMS, Beam


async def beams(
    width: int, *, max_tokens: int | None = None, length_penalty: float = 1.0
) -> list[Beam]:
    """The `width` best continuations that a beam search finds, best first. Appends nothing.

    A beam ends at EOS, which it keeps. Its `score` is `logprob / len(tokens) ** length_penalty`.
    Biases and logit programs count, and a beam with text that is under a `ban` is left out.
    """
    session = await ready()
    session.undo_heal()
    check_count("width", width, 1, MAX_BEAMS)
    length = session.tokens_left()
    if max_tokens is not None:
        length = min(length, check_count("max_tokens", max_tokens))
    if not takes_drafts(session.sampling):
        raise ValueError("beams cannot run under a logit program with state or a follower")
    if session.watches and session.link.stack.private:
        # A result that listed them would show a client what the operator's guard is to keep back.
        raise ValueError("beams cannot run inside a preset's guards, which would not see them")
    penalty = check_number("length_penalty", length_penalty, -10, 10)
    call = protocol.Beams(width, length, penalty, session.vocabulary.text_mask, session.sampling)
    found = session.link.call(call, protocol.Continuations).beams
    allowed = [beam for beam in found if not is_banned(session.vocabulary.detokenize(beam.tokens))]
    if not allowed:
        raise RuntimeError("every beam has banned text; more beams may find one without")
    return allowed


async def resample(log_weight: float, *, population: int | None = None) -> float:
    """Once every live fork has called this, draw the forks again by weight.

    A fork may be cancelled, or return in several copies. There are as many as before, or else
    `population`. Each gets back its new log weight: an equal share of the total.
    """
    session = await ready()
    isolation.require_private()
    if check_number("log_weight", log_weight, -math.inf, math.inf) == math.inf:
        raise ValueError("log_weight must be a number or -inf")
    if population is not None:
        check_count("population", population, least=1)
    # Not the id, which depends on the order in which forks happen to arrive.
    lineage = session.lineage if session.lineage is not None else self_seq_id()
    seed = session.link.request.seed
    chance = random.Random(None if seed is None else f"{seed} {lineage}")
    everyone = await gather([lineage, repr(float(log_weight)), chance.random(), population])
    ids = sorted(everyone, key=lambda seq_id: everyone[seq_id][0])
    _, _, offset, population = everyone[ids[0]]
    population = population or len(ids)
    log_weights = [float(everyone[seq_id][1]) for seq_id in ids]
    if (top := max(log_weights)) == -math.inf:
        raise ValueError("every fork has a weight of 0")
    weights = [math.exp(value - top) for value in log_weights]
    copies = dict(zip(ids, _systematic(weights, population, offset), strict=True))

    if not (count := copies[self_seq_id()]):
        cancel()
    # Until they have gone, they count towards the limit on forks.
    await wait_forks(*(seq_id for seq_id in ids if not copies[seq_id]))
    share = top + math.log(math.fsum(weights) / population)
    try:
        branch = await fork(count)
    except ValueError as refusal:
        if population > len(ids):
            raise
        warn(f"resample lets one fork stand for several: {refusal}")
        branch, share = 0, share + math.log(count)
    session.lineage = [chance.getrandbits(52) for _ in range(branch + 1)][-1]
    return share


def _systematic(weights: list[float], population: int, offset: float) -> list[int]:
    """How many of `population` evenly spaced points fall to each weight."""
    total, so_far, given, counts = sum(weights), 0.0, 0, []
    for weight in weights:
        so_far += weight
        reached = math.ceil(so_far / total * population - offset)
        counts.append(reached - given)
        given = reached
    return counts


class every:  # lower case, as it is used like a function
    """Call `callback()` after every `count` tokens that are sampled inside the block.

    It may be async, and may `fork`, `gather`, `resample` or `cancel`, but not change the tokens.
    """

    def __init__(self, count: int, callback: Callable[[], object]) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        self._periodic = Periodic(check_count("count", count, least=1), callback)

    def __enter__(self) -> None:
        self._session = current()
        self._periodic.depth = self._session.link.depth
        self._session.periodics.append(self._periodic)

    def __exit__(self, *exception: object) -> None:
        self._session.periodics.remove(self._periodic)

"""From a row of logits to a token, for back ends whose logits are in this process."""

import copy
import random
from collections.abc import Callable, Iterable

import numpy as np
from msgspec.structs import replace

from vllm_aici import protocol as p
from vllm_aici.backends.penalties import penalized
from vllm_aici.core.run import Run, drafting
from vllm_aici.core.sampling import resolve
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.core.states import values_for
from vllm_aici.logits.arrays import NumpyArrays
from vllm_aici.logits.batch import Batch
from vllm_aici.logits.evaluator import Inputs
from vllm_aici.logits.readouts import decode


def draw(
    raw: np.ndarray, run: Run, sequence: Sequence, followers: Iterable[np.ndarray] = ()
) -> Draw:
    """`raw` is the model's row for the next token of `sequence`. It is left unchanged.

    `followers` has the row after each of `sequence.follower_contexts()`.
    """
    how, context = resolve(sequence.sampling, run.request), sequence.context
    mask, sampling, logits = sequence.mask, sequence.sampling, raw
    if mask is not None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(raw), bitorder="little")
        logits = np.where(allowed.view(bool), raw, -np.inf)
    if run.spec.penalties:
        logits = penalized(logits, run.spec.penalties, sequence)
    if not (sampling.track or sampling.bias or sampling.programs):
        return Draw(_choose(logits, how, sequence), mask, sampling)

    seed = random.getrandbits(63) if sequence.seed is None else sequence.seed % (1 << 63)
    batch = Batch(NumpyArrays(), [sampling], [seed], len(raw))
    states = values_for(sampling, sequence.states)
    tokens = np.concatenate([np.full(max(0, batch.window - len(context)), -1), context])
    inputs = Inputs(
        raw=_as_batch(raw),
        context=tokens[None],
        length=np.array([[len(context)]]),
        states=_as_batch(states) if states else None,
        followers=[_as_batch(row) for row in followers],
    )
    with np.errstate(all="ignore"):
        token = _choose(batch.transform(_as_batch(logits), inputs)[0], how, sequence)
        readouts, _ = batch.finish(np.array([[token]]))
    return Draw(token, mask, sampling, decode(sampling, token, readouts[0].tolist(), len(raw)))


def draw_along(
    draft: list[int], row_after: Callable[[int], np.ndarray], run: Run, sequence: Sequence
) -> list[Draw]:
    """Draw for as long as the tokens are the draft's, and then one more.

    `row_after(n)` is the model's row after the first `n` tokens of the draft.
    """
    draws = [draw(row_after(0), run, sequence)]
    ahead = copy.copy(sequence)
    ahead.context = sequence.context[:]
    for token, mask in zip(draft, drafting.masks_after(sequence, draft), strict=True):
        if token != draws[-1].token:
            break
        draws[-1] = replace(draws[-1], drafted=True)
        ahead.context.append(token)
        ahead.mask = mask
        draws.append(draw(row_after(len(draws)), run, ahead))
    drafting.count(run, sequence, len(draft), len(draws) - 1)
    return draws


def _as_batch(row: Iterable[float]) -> np.ndarray:
    return np.array([row], np.float32)


def likeliest(raw: np.ndarray, k: int) -> p.Likeliest:
    logprobs = log_softmax(raw)
    return p.Likeliest([(int(t), float(logprobs[t])) for t in _ranked(raw, k)])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _choose(logits: np.ndarray, how: p.RequestInfo, sequence: Sequence) -> int:
    best = int(logits.argmax())
    if not how.temperature or not np.isfinite(logits[best]):
        return best
    weights = np.exp((logits - logits[best]) / how.temperature)
    tokens = np.flatnonzero(weights >= how.min_p if how.min_p else weights)
    if how.top_k or how.top_p < 1:
        tokens = tokens[_ranked(weights[tokens], how.top_k or len(tokens))]
        totals = weights[tokens].cumsum(dtype=np.float64)
        tokens = tokens[: np.searchsorted(totals, how.top_p * totals[-1]) + 1]
    # By position, so that the same seed gives the same tokens however steps fall into batches.
    seed = None if sequence.seed is None else (sequence.seed % (1 << 64), len(sequence))
    # A race, with a wait for each id. Logits are rounded differently in each shape of batch, which
    # matters here only in a near tie. It would move every token's place in a cumulative sum.
    waits = np.random.default_rng(seed).standard_exponential(len(weights))
    return int(tokens[(weights[tokens] / waits[tokens]).argmax()])


def _ranked(values: np.ndarray, k: int) -> np.ndarray:
    """The places of the `k` largest values, largest first, and lowest first among equals."""
    k = min(k, len(values))
    places = np.flatnonzero(values >= np.partition(values, -k)[-k])
    return places[np.argsort(-values[places], kind="stable")[:k]]

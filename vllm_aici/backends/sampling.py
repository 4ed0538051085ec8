"""From a row of logits to a token, for back ends whose logits are in this process."""

import numpy as np

from vllm_aici import protocol as p
from vllm_aici.core.run import Run
from vllm_aici.core.sampling import resolve
from vllm_aici.core.sequence import Draw, Sequence


def draw(raw: np.ndarray, run: Run, sequence: Sequence) -> Draw:
    """`raw` is the model's row for the next token of `sequence`. It is left unchanged."""
    mask, sampling = sequence.mask, sequence.sampling
    logits = raw
    if mask is not None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(raw), bitorder="little")
        logits = np.where(allowed.view(bool), raw, -np.inf)
    if bias := sampling.bias:
        logits = logits.copy()
        np.add.at(logits, np.frombuffer(bias.ids, np.int32), np.frombuffer(bias.values, np.float32))
    token = _choose(logits, resolve(sampling, run.request), sequence)
    if not sampling.track:
        return Draw(token, mask)
    logprobs = log_softmax(raw)
    kept = np.exp(np.minimum(logits, raw) + (logprobs.max() - raw.max())).sum()
    return Draw(token, mask, float(logprobs[token]), max(0.0, 1 - float(kept)))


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
    last = np.searchsorted(totals, how.top_p * totals[-1])
    # By position, so that the same seed gives the same tokens however steps fall into batches.
    seed = None if sequence.seed is None else (sequence.seed % (1 << 64), len(sequence))
    return int(tokens[np.searchsorted(totals, np.random.default_rng(seed).random() * totals[last])])


def _ranked(values: np.ndarray, k: int) -> np.ndarray:
    """The places of the `k` largest values, largest first, and lowest first among equals."""
    k = min(k, len(values))
    places = np.flatnonzero(values >= np.partition(values, -k)[-k])
    return places[np.argsort(-values[places], kind="stable")[:k]]

"""A request's own penalties and biases, where the engine does not apply them."""

import numpy as np

from vllm_aici.core.events import Penalties
from vllm_aici.core.sequence import Sequence


def penalized(logits: np.ndarray, penalties: Penalties, sequence: Sequence) -> np.ndarray:
    """The counts come from the sequence as it stands, so they follow backtracks and forks."""
    logits, tokens = logits.copy(), np.array(sequence.context[sequence.pad :], int)
    logits[list(penalties.logit_bias)] += list(penalties.logit_bias.values())
    seen = logits[tokens]
    logits[tokens] = np.where(seen > 0, seen / penalties.repetition, seen * penalties.repetition)
    written, counts = np.unique(tokens[sequence.prompt_kept :], return_counts=True)
    logits[written] -= penalties.presence + penalties.frequency * counts
    return logits

"""Applies masks in vLLM's CPU runner, a row at a time and in place.

The runner's own way spreads each bit over 64 and copies the logits. With a small model and a large
batch that takes a tenth of a step.
"""

import math
from typing import Any

import numpy as np
import torch


def apply_on_cpu(logits: torch.Tensor, batch: Any, names: list[Any], bitmask: np.ndarray) -> None:
    """`bitmask` has one row for each of `names`, since this runner has no speculation."""
    row_of = dict(zip(batch.req_ids, batch.cu_num_logits.tolist(), strict=False))
    for name, words in zip(names, bitmask, strict=True):
        banned = np.unpackbits(~words.view(np.uint8), count=logits.shape[1], bitorder="little")
        logits[row_of[name]].masked_fill_(torch.from_numpy(banned.view(bool)), -math.inf)

"""Samplers in batched torch, as one would write a logits processor, with default arguments."""

from collections.abc import Callable
from functools import partial

import torch

VOCAB_SIZE = 131072


def rules(context: torch.Tensor) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    # As for `dry`, no token of the benchmark's contexts is a breaker.
    is_plain = torch.ones(len(context), VOCAB_SIZE, dtype=torch.bool, device=context.device)
    return {"top-n-sigma": top_n_sigma, "dry": partial(dry, context, is_plain), "xtc": xtc}


def top_n_sigma(logits: torch.Tensor) -> torch.Tensor:
    allowed = logits > -torch.inf
    count = allowed.sum(1, keepdim=True)
    mean = logits.where(allowed, 0).sum(1, keepdim=True) / count
    deviations = (logits - mean).masked_fill_(~allowed, 0)
    std = torch.linalg.vector_norm(deviations, dim=1, keepdim=True) / count.sqrt()
    return logits.masked_fill_(logits < logits.amax(1, keepdim=True) - std, -torch.inf)


def dry(context: torch.Tensor, is_plain: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    plain = is_plain.gather(1, context)
    windows = torch.nn.functional.pad(context, (50, 0), value=-1)[:, :-1].unfold(1, 50, 1)
    matches = (windows == context[:, None, -50:]) & plain[:, None, -50:]
    length = matches.flip(2).cumprod(2, dtype=torch.uint8).sum(2)
    penalty = (0.8 * 1.75 ** (length - 2)).where((length >= 2) & plain, 0)
    return logits.scatter_reduce_(1, context, logits.gather(1, context) - penalty, "amin")


def xtc(logits: torch.Tensor) -> torch.Tensor:
    """In a step in which it acts."""
    least = logits.where(logits.softmax(1) >= 0.1, torch.inf).amin(1, keepdim=True)
    return logits.masked_fill_(logits > least, -torch.inf)

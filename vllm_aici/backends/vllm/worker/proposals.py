"""Puts controllers' guesses in place of what the server's own drafter proposes.

A guess was made before the latest tokens were sampled, and only the device knows those. So the
device checks that they are the guess's first tokens, and takes the ones that follow.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from vllm_aici.backends.vllm.worker.messages import Guess
from vllm_aici.logits.arrays import TorchArrays
from vllm_aici.protocol import MAX_DRAFTS

_NO_TOKEN = -1  # past the end of a guess. The drafter's token stays there, as the model reads it.


class ProposalHook:
    def __init__(self, runner: Any, xp: TorchArrays) -> None:
        self.guesses: dict[str, Guess] = {}  # for the step that has just sampled
        self._states = runner.req_states
        self._xp = xp
        if speculator := getattr(runner, "speculator", None):
            speculator.propose = partial(self._propose, speculator.propose)

    def _propose(self, propose: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch, proposed, guesses = input_batch, propose(input_batch, *args, **kwargs), self.guesses
        self.guesses = {}
        if not guesses:
            return proposed
        load, width = self._xp.load, proposed.shape[1]
        table = np.full((len(guesses), MAX_DRAFTS + 1), _NO_TOKEN)
        for row, guess in zip(table, guesses.values(), strict=True):
            row[: len(guess.tokens)] = guess.tokens
        places = np.array([batch.req_ids.index(request_id) for request_id in guesses])
        slots, guessed = load(batch.idx_mapping_np[places].astype(np.int64)), load(table)
        starts = load(np.array([[guess.position] for guess in guesses.values()]))

        tokens, columns = self._states.all_token_ids.gpu, self._xp.arange(MAX_DRAFTS + 1)
        drawn = tokens[slots[:, None], (starts + columns).clamp(max=tokens.shape[1] - 1)]
        count = self._states.total_len.gpu[slots][:, None] - starts
        holds = ((drawn == guessed) | (columns >= count)).all(1, keepdim=True)
        ours = guessed.gather(1, (count + self._xp.arange(width)).clamp(0, MAX_DRAFTS))
        rows, use = load(places), holds & (ours != _NO_TOKEN)
        return proposed.index_copy(0, rows, torch.where(use, ours.to(proposed), proposed[rows]))

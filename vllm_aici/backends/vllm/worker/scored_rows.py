"""Keeps `score` from running the model's head on every position of the batch.

When one request wants prompt log probabilities, vLLM computes logits for all the positions of the
step, those of other requests' prompts included. Here it is shown only the rows that it will report.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def narrow_to_scored_rows(scorer: Any, load: Callable[[np.ndarray], Any]) -> None:
    """`scorer` is a model runner's prompt log probabilities worker."""
    compute = scorer.compute_prompt_logprobs
    scorer.compute_prompt_logprobs = partial(_compute, compute, scorer, load)


def _compute(
    compute: Any,
    scorer: Any,
    load: Callable[[np.ndarray], Any],
    head: Any,
    hidden_states: Any,
    batch: Any,
    tokens: Any,
    num_computed: Any,
    prompt_lens: np.ndarray,
) -> Any:
    slots, computed = batch.idx_mapping_np, batch.num_computed_prefill_tokens_np
    places = np.flatnonzero(scorer.uses_prompt_logprobs[slots] & (computed < prompt_lens[slots]))
    if not len(places):
        return {}
    slots, computed = slots[places], computed[places]
    begins, ends = batch.query_start_loc_np[places], batch.query_start_loc_np[places + 1]
    # Each keeps one row at least, since vLLM takes no request without any.
    skipped = np.clip(scorer.prompt_logprob_start[slots] - computed, 0, ends - begins - 1)
    counts = (ends - begins - skipped).astype(np.int32)
    starts = np.cumsum([0, *counts], dtype=np.int32)
    rows = np.concatenate([np.arange(*span) for span in zip(ends - counts, ends, strict=True)])
    narrow = dataclasses.replace(
        batch,
        req_ids=[batch.req_ids[place] for place in places],
        idx_mapping=batch.idx_mapping[load(places)],
        idx_mapping_np=slots,
        num_computed_prefill_tokens_np=computed + skipped,
        num_scheduled_tokens=counts,
        num_tokens=len(rows),
        prefill_len_np=batch.prefill_len_np[places],
        query_start_loc=load(starts),
        query_start_loc_np=starts,
    )
    num_computed = num_computed.clone()
    num_computed[narrow.idx_mapping.long()] += load(skipped.astype(np.int32))
    return compute(head, hidden_states[load(rows)], narrow, tokens, num_computed, prompt_lens)

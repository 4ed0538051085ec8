"""Checks controllers' drafts, in a model runner that has no speculation of its own.

The runner sees a request with several positions to compute and one token for them. We write the
draft behind that token, and give the request a row of logits at each position. vLLM's sampler then
draws from every row as it would in a step of its own, since its noise depends only on the seed and
the position, and its penalties count the tokens of the earlier rows. The draws are kept up to the
first that differs from the draft, and the runner takes the other positions back.

Nothing here waits for the device.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from vllm_aici.backends.vllm.worker.messages import drafts_of
from vllm_aici.logits.arrays import TorchArrays
from vllm_aici.protocol import MAX_DRAFTS

Masks = dict[str, list[bytes | None]]


class DraftChecker:
    def __init__(self, runner: Any, xp: TorchArrays) -> None:
        self._xp = xp
        self._drafts: dict[int, tuple[str, list[int]]] = {}  # of this step, by place in the batch
        runner.prepare_inputs = partial(self._prepare_inputs, runner.prepare_inputs)

    def _prepare_inputs(self, prepare: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        batch, drafts = prepare(step, *args, **kwargs), drafts_of(step)
        places = enumerate(batch.req_ids) if drafts else ()
        self._drafts = {place: (name, drafts[name]) for place, name in places if name in drafts}
        if self._drafts:
            self._add_rows(batch)
        return batch

    def _add_rows(self, batch: Any) -> None:
        load, counts = self._xp.load, np.ones(batch.num_reqs, np.int32)
        for place, (_, draft) in self._drafts.items():
            counts[place] += len(draft)
        first_rows = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        ends = batch.query_start_loc_np[1 : batch.num_reqs + 1].astype(np.int64)
        offsets = np.arange(first_rows[-1]) - first_rows[:-1].repeat(counts)
        inputs = (ends - counts).repeat(counts) + offsets

        # The runner has put each request's last token at the end of its positions.
        drafted, tokens = list(self._drafts), batch.input_ids
        tokens[load((ends - counts)[drafted])] = tokens[load(ends[drafted] - 1)]
        guessed = [token for _, draft in self._drafts.values() for token in draft]
        tokens[load(inputs[offsets > 0])] = load(np.array(guessed, np.int32))

        batch.logits_indices = load(inputs)
        batch.cu_num_logits, batch.cu_num_logits_np = load(first_rows), first_rows
        batch.expanded_idx_mapping = load(batch.idx_mapping_np.astype(np.int64).repeat(counts))
        batch.expanded_local_pos = load(offsets.astype(np.int32))

    def with_masks(
        self, batch: Any, names: list[Any], bitmask: np.ndarray, masks: Masks
    ) -> tuple[Any, list[Any], np.ndarray]:
        """The arguments of vLLM's masking, with the row after each draft token among them.

        It masks only the first row of a request, so each row passes for a request here.
        """
        if not any(map(any, masks.values())):
            return batch, names, bitmask
        first_rows = batch.cu_num_logits_np.tolist()
        after = {
            row: mask
            for place, (name, _) in self._drafts.items()
            for row, mask in enumerate(masks.get(name, ()), first_rows[place] + 1)
            if mask is not None
        }
        row_of = dict(zip(batch.req_ids, first_rows, strict=False))
        rows = [*(row_of[name] for name in names), *after]
        joined = bytearray().join([bitmask.tobytes(), *after.values()])
        starts = self._xp.load(np.arange(first_rows[-1] + 1, dtype=np.int32))
        by_row = SimpleNamespace(req_ids=range(first_rows[-1]), cu_num_logits=starts)
        return by_row, rows, np.frombuffer(joined, np.int32).reshape(len(rows), -1)

    def check(self, output: Any, batch: Any, masks: Masks) -> None:
        """Turn the sampler's token for each row into the tokens of each request.

        A draft token with no mask after it is never kept.
        """
        if not self._drafts:
            return
        # One width, so that vLLM compiles one more variant of the kernel that reads the tokens.
        expected = np.full((batch.num_reqs, MAX_DRAFTS + 1), -1)
        for place, (name, draft) in self._drafts.items():
            length = len(masks.get(name, ()))
            expected[place, :length] = draft[:length]
        first_rows, load = batch.cu_num_logits_np[:, None].astype(np.int64), self._xp.load
        rows = load(np.minimum(first_rows[:-1] + np.arange(MAX_DRAFTS + 1), first_rows[1:] - 1))
        output.sampled_token_ids = tokens = output.sampled_token_ids.view(-1)[rows]
        kept = (tokens == load(expected)).cumprod(1).sum(1).to(output.num_sampled.dtype)
        output.num_sampled += kept
        output.num_rejected -= kept
        if output.num_nans is not None:
            output.num_nans = output.num_nans[rows[:, 0]]
        self._drafts = {}

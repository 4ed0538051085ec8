"""Everything that differs between the two vLLM releases that the plugin supports."""

from typing import Any

import msgspec
import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

IS_0_35 = "new_logprobs" in EngineCoreOutput.__struct_fields__


class _ScoredOutput(EngineCoreOutput):
    """0.35 has this field. 0.36 keeps the log probabilities of a whole batch in one array."""

    new_logprobs: LogprobsLists | None = None


def with_logprobs(output: EngineCoreOutput, rows: LogprobsLists) -> EngineCoreOutput:
    """A copy of `output` with a row for each of its tokens. Send it with `append_outputs`."""
    return _ScoredOutput(**{**msgspec.structs.asdict(output), "new_logprobs": rows})


def append_outputs(batch: EngineCoreOutputs, outputs: list[EngineCoreOutput]) -> None:
    """Add outputs to a batch, whose log probabilities vLLM finds by each output's position."""
    scored = [output for output in outputs if isinstance(output, _ScoredOutput)]
    if not IS_0_35 and (scored or batch.packed_logprobs is not None):
        theirs = batch.packed_logprobs
        parts = [] if theirs is None else [theirs]
        starts = [0] * len(batch.outputs) if theirs is None else theirs.cu_num_generated_tokens
        end = sum(len(part.logprobs) for part in parts)
        for output in outputs:
            starts.append(end)
            if isinstance(output, _ScoredOutput):
                parts.append(output.new_logprobs)
                end += len(parts[-1].logprobs)
                output.new_logprobs = None
        batch.packed_logprobs = LogprobsLists(
            _stack([part.logprob_token_ids for part in parts]),
            _stack([part.logprobs for part in parts]),
            np.concatenate([part.sampled_token_ranks for part in parts]),
            starts,
        )
    batch.outputs += outputs


def _stack(tables: list[np.ndarray]) -> np.ndarray:
    """Narrow tables are padded. A request reads only as many columns as it asked for."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate([np.pad(t, ((0, 0), (0, width - t.shape[1]))) for t in tables])


def awaits_this_step(manager: Any, hit: Any, num_tokens: int) -> bool:
    """Whether vLLM puts off a prefix cache hit because the coming pass has yet to compute it."""
    if not IS_0_35:
        return manager.coordinator.has_unmaterialized_hit(hit.blocks, num_tokens)
    groups = zip(manager.coordinator.single_type_managers, hit.blocks, strict=True)
    return any(
        table and table[-1].block_hash in getattr(group, "cached_blocks_this_step", ())
        for group, table in groups
    )

"""As much of a model runner as the sampler hook attaches to, on tensors that hold no data.

A GPU's host only queues the hook's work. It does the same here, on torch's `meta` device.
"""

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_aici.backends.vllm.worker.messages import ReadoutKey
from vllm_aici.backends.vllm.worker.sampler_hook import SamplerHook

_DEVICE = torch.device("meta")


class _KnownShapes(TorchDispatchMode):
    """torch works out a `meta` result in Python, which takes ten times as long as a launch."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        key = op, _outline(args), _outline(tuple(kwargs.items()))
        if (result := self._results.get(key)) is None:
            result = op(*args, **kwargs)
            if all(part.is_meta for part in (result if type(result) is tuple else [result])):
                self._results[key] = result
        return result


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


class Runner:
    def __init__(self, vllm_config: Any) -> None:
        slots, model = vllm_config.scheduler_config.max_num_seqs, vllm_config.model_config
        self.vllm_config = vllm_config
        self.req_states = SimpleNamespace(
            device=_DEVICE,
            max_num_reqs=slots,
            vocab_size=model.get_vocab_size(),
            all_token_ids=_empty(slots, model.max_model_len, dtype=torch.int32),
            **dict.fromkeys(("prompt_len", "prefill_len", "total_len")),
        )
        self.sampler = SimpleNamespace(
            logits_processors=[], needs_logits_processing=np.zeros(slots, bool)
        )
        self.structured_outputs_worker = SimpleNamespace(apply_grammar_bitmask=lambda *_: None)
        self.prompt_logprobs_worker = SimpleNamespace(compute_prompt_token_id_logprobs=dict)
        self._slots: dict[str, int] = {}
        self._free = list(range(slots))
        self._batch = SimpleNamespace()
        self._known_shapes = _KnownShapes()
        self._hook = SamplerHook(self)

    def add(self, request_id: str) -> None:
        self.remove(request_id)
        slot = self._slots[request_id] = self._free.pop()
        self.sampler.needs_logits_processing[slot] = self._hook.processor.add_request(slot, None)

    def remove(self, request_id: str) -> None:
        if request_id in self._slots:
            self._free.append(self._slots.pop(request_id))

    def prepare(self, step: SchedulerOutput, lengths: dict[str, int]) -> None:
        """`lengths` are those before the step."""
        with torch.inference_mode(), self._known_shapes:
            self._batch = self.prepare_inputs(step, lengths)

    def prepare_inputs(self, step: SchedulerOutput, lengths: dict[str, int]) -> SimpleNamespace:
        drafts, counts = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens
        return SimpleNamespace(
            req_ids=list(counts),
            num_reqs=len(counts),
            query_start_loc_np=np.cumsum([0, *counts.values()]),
            input_ids=_empty(step.total_num_scheduled_tokens, dtype=torch.int32),
            idx_mapping_np=np.array([self._slots[i] for i in counts]),
            cu_num_logits=_empty(len(counts) + 1, dtype=torch.int32),
            cu_num_logits_np=np.cumsum([0, *(1 + len(drafts.get(i, ())) for i in counts)]),
            # Rounded up, so that shapes come again.
            seq_lens_cpu_upper_bound=torch.tensor([lengths[i] + counts[i] | 255 for i in counts]),
        )

    def readouts(self, grammar: GrammarOutput | None) -> dict[ReadoutKey, torch.Tensor]:
        """Sample through the hook. What it reads off is all zeros."""
        with torch.inference_mode(), self._known_shapes:
            self.sample(None, self._batch, grammar)
        readouts = self.prompt_logprobs_worker.compute_prompt_token_id_logprobs()
        return {key: torch.zeros(values.shape) for key, values in readouts.items()}

    def sample(self, hidden_states: None, batch: Any, grammar: GrammarOutput | None) -> Any:
        num_rows = batch.cu_num_logits_np[-1]
        logits = _empty(num_rows, self.req_states.vocab_size)
        if grammar is not None:
            self.structured_outputs_worker.apply_grammar_bitmask(
                logits, batch, grammar.structured_output_request_ids, grammar.grammar_bitmask
            )
        if self.sampler.needs_logits_processing[batch.idx_mapping_np].any():
            column = _empty(num_rows, dtype=torch.int64)
            context = SimpleNamespace(
                idx_mapping_np=batch.idx_mapping_np, pos=column, input_ids=column
            )
            for processor in self.sampler.logits_processors:
                processor.apply(logits, context)
        drafts = self.vllm_config.num_speculative_tokens
        shape = (batch.num_reqs, 1 + drafts) if drafts else (num_rows, 1)
        counts = _empty(batch.num_reqs, dtype=torch.int32)
        output = SimpleNamespace(num_sampled=counts, num_rejected=counts, num_nans=None)
        output.sampled_token_ids = _empty(*shape, dtype=torch.int64)
        return [output]


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_DEVICE)

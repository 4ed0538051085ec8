"""As much of a model runner as the sampler hook attaches to, on tensors that hold no data.

A GPU's host only queues the hook's work. It does the same here, on torch's `meta` device.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.core.sched.output import GrammarOutput

from vllm_aici.backends.vllm.worker.messages import ReadoutKey
from vllm_aici.backends.vllm.worker.sampler_hook import SamplerHook

_DEVICE = torch.device("meta")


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
        self._hook = SamplerHook(self)

    def add(self, request_id: str) -> None:
        slot = self._slots[request_id] = self._free.pop()
        self.sampler.needs_logits_processing[slot] = self._hook.processor.add_request(slot, None)

    def remove(self, request_id: str) -> None:
        if request_id in self._slots:
            self._free.append(self._slots.pop(request_id))

    def step(
        self, rows: dict[str, int], lengths: dict[str, int], grammar: GrammarOutput | None
    ) -> dict[ReadoutKey, torch.Tensor]:
        """Sample `rows` for each request, and return the hook's readouts, which are zeros."""
        batch = SimpleNamespace(
            req_ids=list(rows),
            idx_mapping_np=np.array([self._slots[request_id] for request_id in rows]),
            cu_num_logits=_empty(len(rows) + 1, dtype=torch.int32),
            cu_num_logits_np=np.cumsum([0, *rows.values()]),
            seq_lens_cpu_upper_bound=torch.tensor([lengths[request_id] for request_id in rows]),
        )
        self.sample(None, batch, grammar)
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
        shape = len(batch.req_ids), 1 + self.vllm_config.num_speculative_tokens
        return [SimpleNamespace(sampled_token_ids=_empty(*shape, dtype=torch.int64))]


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_DEVICE)

"""The sampler hook: what has to happen next to the logits, in the model's workers.

Float biases, the model's own log probabilities and dropped mass all need the logits before the
mask, which a logits processor never sees; and vLLM's standalone CPU runner loads no processors.
So the hook wraps the step that applies the mask, which the GPU and CPU runners have in common.
Nothing in a step waits for the device.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from vllm_aici.protocol import Bias, mask_bytes

# In a segment's `extra_args`, encoded. JSON has no bytes, so an HTTP client cannot forge it.
EXTRAS_KEY = "aici_extras"

# Biases stay finite and within float16's range, so that no row of logits can become NaN.
# `core` fails a sequence that draws a banned token because nothing else was left.
MAX_BIAS = 1e4
BANNED = -3e4


class Extras(msgspec.Struct, frozen=True):
    bias: Bias | None = None
    track: bool = False
    top_k: int = 0


@dataclass
class _Request:
    extras: Extras
    bias: tuple[torch.Tensor, torch.Tensor] | None


class SamplerHook:
    """Its results travel in `prompt_token_id_logprobs`, a tensor for each request."""

    def __init__(self, runner: Any) -> None:
        self._device = runner.device
        self._requests: dict[str, _Request] = {}
        self._tracked: dict[str, tuple[int, torch.Tensor, torch.Tensor]] = {}
        self._readouts: dict[str, torch.Tensor] = {}

        masker, scorer = runner.structured_outputs_worker, runner.prompt_logprobs_worker
        self._add, runner.add_requests = runner.add_requests, self.add_requests
        self._remove, runner._remove_request = runner._remove_request, self.remove_request
        self._mask, masker.apply_grammar_bitmask = masker.apply_grammar_bitmask, self.apply_mask
        self._sample, runner.sample = runner.sample, self.sample
        self._scores = scorer.compute_prompt_token_id_logprobs
        scorer.compute_prompt_token_id_logprobs = self.take_readouts

    def add_requests(self, scheduler_output: Any) -> None:
        self._add(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            params = request.sampling_params
            if params and params.extra_args and type(params.extra_args.get(EXTRAS_KEY)) is bytes:
                extras = msgspec.msgpack.decode(params.extra_args[EXTRAS_KEY], type=Extras)
                bias = self._load_bias(extras.bias) if extras.bias else None
                self._requests[request.req_id] = _Request(extras, bias)

    def remove_request(self, req_id: str) -> Any:
        self._requests.pop(req_id, None)
        return self._remove(req_id)

    def apply_mask(
        self, logits: torch.Tensor, batch: Any, req_ids: list[str], bitmask: Any
    ) -> None:
        ours = {i: self._requests[i] for i in req_ids if i in self._requests}
        if not ours:
            self._mask(logits, batch, req_ids, bitmask)
            return
        # These segments take no drafts, so only the first row of each counts.
        places = {req_id: index for index, req_id in enumerate(batch.req_ids)}
        indices = self._to_device(np.array([places[req_id] for req_id in ours]))
        rows = dict(zip(ours, batch.cu_num_logits[indices].long().split(1), strict=True))
        watched = (i for i, request in ours.items() if request.extras.track or request.extras.top_k)
        unmasked = {req_id: logits[rows[req_id]][0].float() for req_id in watched}
        self._mask(logits, batch, req_ids, bitmask)
        for req_id, request in ours.items():
            if request.bias:
                ids, values = request.bias
                logits[rows[req_id], ids] = (logits[rows[req_id], ids] + values).to(logits.dtype)
        while unmasked:
            req_id, raw = unmasked.popitem()
            extras, logprobs = ours[req_id].extras, raw.log_softmax(-1)
            if extras.track:
                lowered = (logits[rows[req_id]][0] - raw).clamp(max=0)
                kept = (logprobs + lowered).exp().nansum()
                self._tracked[req_id] = places[req_id], logprobs, (1 - kept).clamp(min=0)
            if extras.top_k:
                top = logprobs.topk(min(extras.top_k, len(logprobs)))
                self._readouts[req_id] = torch.stack([top.indices.float(), top.values])

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        result = self._sample(*args, **kwargs)
        for req_id, (index, logprobs, dropped_mass) in self._tracked.items():
            token = result[0].sampled_token_ids[index, :1].long()
            self._readouts[req_id] = torch.cat([logprobs[token], dropped_mass.view(1)])
        self._tracked.clear()
        return result

    def take_readouts(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        readouts, self._readouts = self._readouts, {}
        return {**self._scores(*args, **kwargs), **readouts}

    @torch.inference_mode()
    def warm_up(self, runner: Any) -> None:
        """Mask, bias and copy made-up tensors, so that no request waits for a kernel to load."""
        vocab_size, most = runner.vocab_size, runner.max_num_reqs
        dtype = runner.model_config.head_dtype
        bias = Bias(np.int32(0).tobytes(), np.float32(1).tobytes())
        self._requests["0"] = _Request(Extras(bias, track=True, top_k=1), self._load_bias(bias))
        # On a GPU, vLLM has warmed up its own kernels for masks and copies. Made-up tensors could
        # compile other variants of them, which its JIT monitor may treat as an error.
        on_cpu, mask = self._device.type == "cpu", self._mask
        if not on_cpu:
            self._mask = lambda *args: None
        for power in range((most - 1).bit_length() + 1):
            size = min(1 << power, most)
            starts = torch.arange(size + 1, dtype=torch.int32, device=self._device)
            batch = SimpleNamespace(req_ids=[str(i) for i in range(size)], cu_num_logits=starts)
            logits = torch.zeros(size, vocab_size, dtype=dtype, device=self._device)
            shape = size * runner.decode_query_len, mask_bytes(vocab_size) // 4
            self.apply_mask(logits, batch, batch.req_ids, np.full(shape, -1, np.int32))
            if on_cpu:
                copies = [(block, size + block) for block in range(size)]
                copy_kv_cache_blocks_inplace([torch.zeros(2 * size, 64)], 2 * size, copies)
        self._mask, self._requests, self._tracked, self._readouts = mask, {}, {}, {}

    def _load_bias(self, bias: Bias) -> tuple[torch.Tensor, torch.Tensor]:
        values = np.frombuffer(bias.values, np.float32)
        finite = np.where(values == -math.inf, np.float32(BANNED), values.clip(-MAX_BIAS, MAX_BIAS))
        ids = np.frombuffer(bias.ids, np.int32).astype(np.int64)
        return self._to_device(ids), self._to_device(finite)

    def _to_device(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)

"""The sampler hook: what has to happen next to the logits, in the model's workers.

Float biases, the model's own log probabilities and dropped mass all need the logits before the
mask, which a logits processor never sees; and vLLM's standalone CPU runner loads no processors.
So the hook wraps the step that applies the mask, which the GPU and CPU runners have in common.
Nothing here waits for the device.
"""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from vllm_aici.protocol import Bias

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
        indices = [batch.req_ids.index(req_id) for req_id in ours]
        rows = batch.cu_num_logits[self._to_device(np.array(indices))].long()
        raw = logits[rows].float()
        self._mask(logits, batch, req_ids, bitmask)
        masked = logits[rows].float()
        logprobs = raw.log_softmax(-1)
        for i, (req_id, request) in enumerate(ours.items()):
            if request.bias:
                ids, values = request.bias
                masked[i, ids] += values
            if request.extras.track:
                kept = (logprobs[i] + (masked[i] - raw[i]).clamp(max=0)).exp().nansum()
                self._tracked[req_id] = indices[i], logprobs[i], (1 - kept).clamp(min=0)
            if request.extras.top_k:
                top = logprobs[i].topk(min(request.extras.top_k, logprobs.shape[1]))
                self._readouts[req_id] = torch.stack([top.indices.float(), top.values])
        logits[rows] = masked.to(logits.dtype)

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

    def _load_bias(self, bias: Bias) -> tuple[torch.Tensor, torch.Tensor]:
        values = np.frombuffer(bias.values, np.float32)
        finite = np.where(values == -math.inf, np.float32(BANNED), values.clip(-MAX_BIAS, MAX_BIAS))
        ids = np.frombuffer(bias.ids, np.int32).astype(np.int64)
        return self._to_device(ids), self._to_device(finite)

    def _to_device(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)

"""How a controller's sampling values combine with the request's."""

import msgspec

from vllm_aici.protocol import RequestInfo, Sampling

# Dividing by less can overflow half-precision logits, and is greedy in all but name.
MIN_TEMPERATURE = 0.01


def overridden(request: RequestInfo, sampling: Sampling) -> RequestInfo:
    """Return `request` with the values that `sampling` sets. No top-k is 0."""
    values = {
        name: getattr(request if getattr(sampling, name) is None else sampling, name)
        for name in ("temperature", "top_p", "top_k", "min_p")
    }
    return msgspec.structs.replace(request, **{**values, "top_k": max(0, values["top_k"])})


def resolve(sampling: Sampling, request: RequestInfo) -> RequestInfo:
    """Return `request` with the values in force. Greedy is temperature 0, and needs no others."""
    values = overridden(request, sampling)
    if values.temperature < MIN_TEMPERATURE:
        return msgspec.structs.replace(values, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return values

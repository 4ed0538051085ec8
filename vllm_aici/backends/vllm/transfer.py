"""What a KV connector means for controllers, above all where prefill and decode are separate.

There a router sends each request twice. The prefill server computes the prompt as a plain request,
and its reply says where the blocks are. The decode server fetches them, and runs the controller.
"""

import copy
from typing import TYPE_CHECKING, Any

from vllm.sampling_params import SamplingParams

from vllm_aici.registry import stacks

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These store blocks by their content, as the prefix cache does, and follow every request to do so.
_OFFLOADERS = {
    "FlexKVConnectorV1",
    "HF3FSKVConnector",
    "LMCacheConnectorV1",
    "LMCacheMPConnector",
    "MooncakeStoreConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "UMBPStoreConnector",
}
# These move one request's prompt between servers, and ignore any request that does not ask them to.
_MOVERS = {
    "MooncakeConnector",
    "MooncakePullConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
}


def unsupported_connectors(config: "VllmConfig") -> list[str]:
    found = []
    for name, role in _connectors(config):
        if name not in _MOVERS:
            if name not in _OFFLOADERS or role != "kv_both":
                found.append(f"the KV connector {name} as {role}")
        elif role != "kv_producer" and not config.cache_config.enable_prefix_caching:
            # A run could not take over the blocks received, and would compute its prompt again.
            found.append(f"--no-enable-prefix-caching with {name} as {role}")
    return found


def follows_every_request(config: "VllmConfig") -> bool:
    """Whether a connector keeps its own record of each request's tokens and blocks."""
    return any(name not in _MOVERS for name, _ in _connectors(config))


def is_prefill_leg(params: SamplingParams, config: "VllmConfig") -> bool:
    return _asks("do_remote_decode", params, config)


def is_decode_leg(params: SamplingParams, config: "VllmConfig") -> bool:
    return _asks("do_remote_prefill", params, config)


def names_a_leg(transfer_params: Any) -> bool:
    legs = "do_remote_decode", "do_remote_prefill"
    return isinstance(transfer_params, dict) and any(leg in transfer_params for leg in legs)


def as_prefill_leg(params: SamplingParams) -> SamplingParams:
    """A plain request that computes the prompt, and then writes the token with id 0.

    No controller sees its reply, so a free token would let a client read the model past a preset.
    """
    plain = copy.copy(params)
    plain.max_tokens, plain.min_tokens, plain.allowed_token_ids = 1, 0, [0]
    plain.structured_outputs = plain.logprob_token_ids = None
    plain.logprobs, plain.bad_words = params.logprobs and 0, []
    plain.extra_args = {k: v for k, v in params.extra_args.items() if k not in stacks.FIELDS}
    return plain


def _asks(key: str, params: SamplingParams, config: "VllmConfig") -> bool:
    asked: Any = (params.extra_args or {}).get("kv_transfer_params")
    is_asked = isinstance(asked, dict) and bool(asked.get(key))
    return is_asked and any(name in _MOVERS for name, _ in _connectors(config))


def _connectors(config: "VllmConfig") -> list[tuple[str, str]]:
    """The name and the role of each."""
    if (transfer := config.kv_transfer_config) is None:
        return []
    if transfer.kv_connector != "MultiConnector":
        return [(transfer.kv_connector, transfer.kv_role)]
    children = transfer.kv_connector_extra_config.get("connectors", ())
    return [(child.get("kv_connector"), child.get("kv_role")) for child in children]

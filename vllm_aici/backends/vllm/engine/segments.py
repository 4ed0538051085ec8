"""Segments: the vLLM requests that carry a sequence from one edit to the next.

No computed token or its block hash is ever edited in place, so the prefix cache cannot go stale.
Such an edit makes a new segment, which takes over the old one's blocks through a `Pin`.
"""

import copy
import itertools
from array import array
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from vllm_aici.backends.vllm.engine.pins import Pin
from vllm_aici.backends.vllm.transfer import names_a_leg
from vllm_aici.core.sampling import resolve
from vllm_aici.core.sequence import Sequence
from vllm_aici.protocol import RequestInfo, Sampling

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM sorts outputs by client. No client has this index, so segments' outputs come to us alone.
SEGMENT_CLIENT = -2
# Each segment of a run arrives this much after the last. Under priorities vLLM preempts the latest
# arrival, and two that tied could take each other's memory in turn without end.
_ARRIVAL_GAP_S = 1e-6


class Segment(Request):
    options: dict[str, Any]  # what its `sampling_params` were made of
    pin: Pin | None = None  # until the segment is first scheduled
    sequence: Sequence | None = None  # once it is submitted
    keeps_trail = False  # for its sequence, until another request needs the memory
    num_shared: int = 0  # tokens that it has in common with the pin
    num_seen: int = 0  # of those, how many the model has read before
    continues_run = True  # admitted ahead of new requests, and while the engine drains
    num_given = 0  # tokens that it began with
    mask: bytes | None = None  # of a probe; a sequence's own segment gets one in each step
    sampling = Sampling()  # what the sampler hook is to apply
    sent: Sampling | None = sampling  # what it has been told to,
    sent_after = 0  # after this many preemptions
    instructed = False  # whether that gives it anything to do
    seed: int | None = None  # its sequence's, when it was made
    junction = 0  # where its prompt parts from others in the prefix cache
    had_drafts = False  # so only the worker knows which block has its recurrent state
    needs_reload = False  # it has tokens that the runner lacks
    foreseen: list[int] = []  # noqa: RUF012 - forced text, to follow its draw in flight
    draft: list[int] = []  # noqa: RUF012 - a controller's, which a step in flight is checking
    has_foreseen = False  # it ends in such text, which its sequence may not have


class SegmentFactory:
    def __init__(self, vllm_config: "VllmConfig", hash_block_size: int) -> None:
        self._max_model_len = vllm_config.model_config.max_model_len
        self._hash_lookahead = vllm_config.num_hash_lookahead_tokens
        self._hash_block_size = hash_block_size
        self._ids = itertools.count()
        self._arrivals: WeakKeyDictionary[Request, float] = WeakKeyDictionary()  # by carrier

    def sampling(
        self, carrier: Request, request: RequestInfo, sequence: Sequence, pin: Pin | None
    ) -> Segment:
        """A segment that draws the tokens of `sequence`."""
        inherited = carrier.sampling_params
        values = resolve(sequence.sampling, request)
        num_prompt = num_prompt_tokens(sequence)
        segment = self._make(
            carrier,
            sequence.context,
            num_prompt,
            pin,
            top_p=values.top_p,
            top_k=values.top_k,
            min_p=values.min_p,
            temperature=values.temperature,
            seed=sequence.seed if values.temperature else None,
            presence_penalty=inherited.presence_penalty,
            frequency_penalty=inherited.frequency_penalty,
            repetition_penalty=inherited.repetition_penalty,
            logit_bias=inherited.logit_bias,
            watermarking=inherited.watermarking,
            allowed_token_ids=inherited.allowed_token_ids,
            thinking_token_budget=inherited.thinking_token_budget,
            min_tokens=min(inherited.min_tokens, self._max_model_len - num_prompt),
            _all_stop_token_ids=inherited.all_stop_token_ids,
            _bad_words_token_ids=inherited.bad_words_token_ids,
        )
        segment.sampling, segment.seed = sequence.sampling, sequence.seed
        return segment

    def prefill(
        self, carrier: Request, context: "array[int]", pin: Pin | None, top_k: int = 0
    ) -> Segment:
        """A segment that computes `context`, and can report the likeliest tokens after it."""
        segment = self._make(carrier, context, len(context), pin, temperature=0.0)
        if top_k:
            segment.sampling = Sampling(track=True, top=top_k)
        return segment

    def receiver(self, carrier: Request) -> Segment:
        """A segment that a connector fills with the prompt, from the server that computed it."""
        prompt, given = array("i", carrier.prompt_token_ids), carrier.sampling_params.extra_args
        asked = {"kv_transfer_params": given["kv_transfer_params"]}
        segment = self._make(carrier, prompt, len(prompt), None, temperature=0.0, extra_args=asked)
        segment.continues_run = False
        return segment

    def follower(self, carrier: Request, context: "array[int]", pin: Pin | None) -> Segment:
        if carrier.mm_features:
            # Its prompt is another one, so the request's images have no place in it.
            carrier = copy.copy(carrier)
            carrier.mm_features, carrier.block_hashes = [], []
        return self.prefill(carrier, context, pin)

    def scoring(
        self,
        carrier: Request,
        context: "array[int]",
        continuation: list[int],
        pin: Pin | None,
        top_k: int = 1,
    ) -> Segment:
        """A segment whose prompt log probabilities are those of `continuation`."""
        tokens = context + array("i", continuation)
        # vLLM compiles its kernels for 1 as it starts. With 0, the first score would stall all.
        scored = {"prompt_logprobs": top_k, "prompt_logprob_start": len(context) - 1}
        return self._make(carrier, tokens, len(tokens), pin, temperature=0.0, **scored)

    def _make(
        self,
        carrier: Request,
        tokens: "array[int]",
        num_prompt_tokens: int,
        pin: Pin | None,
        **sampling: Any,
    ) -> Segment:
        options = dict(
            # `core` enforces stops and limits: a segment that stops itself loses its blocks.
            max_tokens=self._max_model_len - num_prompt_tokens,
            ignore_eos=True,
            detokenize=False,
            skip_reading_prefix_cache=bool(carrier.sampling_params.skip_reading_prefix_cache),
            **{"extra_args": _extra_args(carrier), **sampling},
        )
        self._arrivals[carrier] = self._arrivals.get(carrier, carrier.arrival_time) + _ARRIVAL_GAP_S
        source = pin or Pin(carrier)
        # Making and checking them takes a tenth of an edit's time, and few edits change them.
        same = isinstance(source.request, Segment) and source.request.options == options
        segment = Segment(
            request_id=f"{carrier.request_id}/aici-{next(self._ids)}",
            prompt_token_ids=np.frombuffer(tokens, np.int32, num_prompt_tokens),
            sampling_params=source.request.sampling_params if same else SamplingParams(**options),
            pooling_params=None,
            client_index=SEGMENT_CLIENT,
            arrival_time=self._arrivals[carrier],
            mm_features=_media(carrier, tokens),
            lora_request=carrier.lora_request,
            cache_salt=carrier.cache_salt,
            priority=carrier.priority,
        )
        segment.options, segment.num_given = options, len(tokens)
        segment.prefill_stats = None  # assumes that a cache hit lies within the prompt
        segment.append_output_token_ids(tokens[num_prompt_tokens:])

        # Take over the hashes of the shared prefix, or each edit would hash the whole context.
        segment.pin, segment.num_shared = pin, source.shared_with(tokens)
        if bool(segment.mm_features) != bool(source.request.mm_features):
            segment.num_shared = 0  # equal placeholders stand for an image in only one of them
        # The last one is computed for its logits in any case.
        segment.num_seen = min(segment.num_shared, source.num_seen, len(tokens) - 1)
        num_hashes = max(0, segment.num_shared - self._hash_lookahead) // self._hash_block_size
        segment.block_hashes.extend(source.request.block_hashes[:num_hashes])
        segment._block_hasher = carrier._block_hasher
        segment.update_block_hashes()
        return segment


def num_prompt_tokens(sequence: Sequence) -> int:
    """The rest goes in as output tokens, so that presence and frequency penalties count it."""
    return max(1, sequence.pad + sequence.prompt_kept)


def _extra_args(carrier: Request) -> dict[str, Any] | None:
    """What the request has for other plugins, such as their logits processors."""
    given = carrier.sampling_params.extra_args
    extra = {key: value for key, value in given.items() if not key.startswith("aici")}
    if names_a_leg(extra.get("kv_transfer_params")):
        del extra["kv_transfer_params"]  # they are for the receiver alone
    return extra or None


def _media(carrier: Request, tokens: "array[int]") -> list[Any]:
    """The request's images and sounds, unless these tokens are another prompt, as a follower's."""
    if carrier.mm_features and Pin(carrier).shared_with(tokens) >= media_end(carrier):
        return carrier.mm_features
    return []


def media_end(request: Request) -> int:
    """The position after the last placeholder of an image or a sound."""
    places = (feature.mm_position for feature in request.mm_features)
    return max((place.offset + place.length for place in places), default=0)

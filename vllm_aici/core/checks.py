"""Checks on what a guest sends that depend on the vocabulary."""

import math
from array import array

import msgspec

from vllm_aici.config import MAX_PROGRAM_BYTES
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Bias, allows
from vllm_aici.vocabulary import Vocabulary


class Checks:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = vocabulary.size
        self._valid = valid = vocabulary.valid_mask
        self._nothing = bytes(len(valid))
        # Ids without a token are nearly always at the end, so only the tail needs any work.
        self._head = len(valid) - len(valid.lstrip(b"\xff"))
        self._tail = int.from_bytes(valid[self._head :], "little")
        self._everything = None if 8 * self._head + self._tail.bit_count() == self._size else valid

    def tokens(self, tokens: list[int]) -> None:
        if tokens and max(tokens) >= 8 * self._head:
            for token in tokens:
                if token >= self._size or not allows(self._valid, token):
                    raise ControllerError(f"token id {token} is not in the model's vocabulary")

    def mask(self, mask: bytes | None) -> bytes | None:
        """Return what the model may sample under `mask`; `None` if that is every logit."""
        if mask is None:
            return self._everything
        self.mask_size(mask)
        tail = int.from_bytes(mask[self._head :], "little")
        if tail & ~self._tail:
            kept = (tail & self._tail).to_bytes(len(mask) - self._head, "little")
            mask = mask[: self._head] + kept
        if mask == self._nothing:
            raise ControllerError("the mask allows no token")
        return mask

    def mask_size(self, mask: bytes) -> None:
        if len(mask) != len(self._valid):
            raise ControllerError(f"a mask has {len(self._valid)} bytes, not {len(mask)}")

    def bias(self, bias: Bias) -> None:
        if len(bias.ids) != len(bias.values) or len(bias.ids) % 4 or len(bias.ids) > 4 * self._size:
            raise ControllerError("malformed logit_bias")
        if max(array("I", bias.ids), default=0) >= self._size:
            raise ControllerError("logit_bias has an id that is not in the model's vocabulary")
        # NaN and +inf survive a sum; float32 values cannot overflow one.
        total = sum(array("f", bias.values))
        if math.isnan(total) or total == math.inf:
            raise ControllerError("a logit_bias must be a number or -inf")


def check_json(json: bytes) -> None:
    if len(json) > MAX_PROGRAM_BYTES:
        raise ControllerError(f"a JSON value may take {MAX_PROGRAM_BYTES} bytes, not {len(json)}")
    try:
        # `Raw` validates without building objects, which would hold up the engine.
        msgspec.json.decode(json, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ControllerError(f"invalid JSON value: {error}") from None

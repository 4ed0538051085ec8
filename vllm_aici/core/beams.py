"""Beam search, by the rules of Transformers' `num_beams` with its default `early_stopping`.

A beam is a list of tokens and has no process. A back end draws once for each of `live`, and the
likeliest tokens in those draws decide the next beams.
"""

import copy
import heapq
import math
from array import array
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from vllm_aici import protocol as p
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.errors import ControllerError


class LiveBeam(NamedTuple):
    sequence: Sequence  # a stand-in, with the beam's context and what to draw it under
    logprob: float
    parent: int  # its place among the beams of the step before


class BeamSearch:
    def __init__(
        self, sequence: Sequence, call: p.Beams, mask: bytes | None, eos_ids: Collection[int]
    ) -> None:
        self._call = call
        self._eos_ids = eos_ids
        self._start = len(sequence.context)
        # However many of a beam's best tokens end it, `width` others remain.
        top = min(call.width + len(eos_ids), p.MAX_TOP)
        self.sampling = msgspec.structs.replace(
            call.sampling, temperature=0, track=True, entropy=False, top=top, top_of_result=True
        )
        root = copy.copy(sequence)
        root.mask, root.sampling = mask, self.sampling
        self.live = [LiveBeam(root, 0.0, 0)]
        self.finished: list[p.Beam] = []  # the best first
        self._length = 0

    def advance(self, draws: list[Draw]) -> None:
        """`live` is empty once the search is over."""
        width = self._call.width
        self._length += 1
        scale = self._length**self._call.length_penalty
        candidates = []
        for parent, (beam, draw) in enumerate(zip(self.live, draws, strict=True)):
            if draw.readout.fault:
                raise ControllerError(draw.readout.fault)
            assert draw.readout.step is not None
            candidates += [
                (-beam.logprob - logprob, parent, token)
                for token, logprob in draw.readout.step.top
                if logprob > -math.inf
            ]
        heapq.heapify(candidates)
        is_last = self._length == self._call.max_tokens
        live: list[LiveBeam] = []
        for rank in range(min(len(candidates), width) if is_last else len(candidates)):
            cost, parent, token = heapq.heappop(candidates)
            longer = copy.copy(self.live[parent].sequence)
            longer.context = longer.context + array("i", [token])
            if not is_last and token not in self._eos_ids:
                live.append(LiveBeam(longer, -cost, parent))
                if len(live) == width:
                    break
            elif rank < width:
                tokens = longer.context[self._start :].tolist()
                self.finished.append(p.Beam(tokens, -cost, -cost / scale))
        self.finished = heapq.nlargest(width, self.finished, key=lambda beam: beam.score)
        is_full = len(self.finished) == width
        hopeless = live and is_full and live[0].logprob / scale <= self.finished[-1].score
        self.live = [] if hopeless else live

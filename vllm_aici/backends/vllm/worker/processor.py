"""The logits processor that applies biases, logit programs and changes of temperature.

Rows whose sampling has one shape are evaluated together. Nothing here waits for the device, which
alone knows how many drafts of a request are verified: surplus rows repeat its last one.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from vllm_aici.backends.vllm.worker.messages import Instruction, ReadoutKey, StepInput
from vllm_aici.logits.analysis import MAX_STATES, takes_drafts
from vllm_aici.logits.arrays import TorchArrays
from vllm_aici.logits.batch import Batch, reads_raw, shape_of
from vllm_aici.logits.evaluator import Inputs


@dataclass(eq=False)
class _Request:
    id: str
    slot: int
    instruction: Instruction
    shape: bytes
    takes_drafts: bool
    reads_raw: bool


class _Group:
    """Requests of one shape. It lasts while they stay the same, and so do its tensors."""

    def __init__(self, xp: TorchArrays, members: dict[_Request, int], vocab_size: int) -> None:
        self.requests = list(members)
        self.counts = np.array(list(members.values()))
        rows = [request.instruction for request, count in members.items() for _ in range(count)]
        self.batch = Batch(xp, [r.sampling for r in rows], [r.seed for r in rows], vocab_size)
        self.key = ReadoutKey(tuple(request.id for request in members), tuple(members.values()))
        self.slots = xp.load(np.repeat([request.slot for request in members], self.counts))
        self.drafts = xp.load(np.concatenate([np.arange(count) for count in members.values()]))
        self.num_states, self.num_followers = len(rows[0].states), len(rows[0].followers)
        sharpness = np.array([[r.sharpness] for r in rows], np.float32)
        self.greedy = None if sharpness.all() else xp.load(sharpness == 0)
        sharpness[sharpness == 0] = 1
        self.sharpness = None if (sharpness == 1).all() else xp.load(sharpness)
        # In the current step: each row's request, its place among that one's rows, and followers.
        self.places: Any = None
        self.offsets: Any = None
        self.followers: list[Any] = []


class ProgramProcessor(LogitsProcessor):
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        device = req_states.device
        self.xp = TorchArrays(device, partial(async_tensor_h2d, device=device))
        self._raw: Any = None  # those of the step's logits that are read before any mask
        self._raw_rows: Any = None  # for each row of the step, its place in `_raw`
        self._vocab_size = req_states.vocab_size
        self._knows_rows = not vllm_config.num_speculative_tokens  # so none of them is surplus
        # The GPU runner keeps its tensor in a wrapper.
        self._tokens = getattr(req_states.all_token_ids, "gpu", req_states.all_token_ids)
        self._states = torch.zeros(req_states.max_num_reqs, MAX_STATES, device=device)
        self._requests: dict[int, _Request] = {}  # by slot
        self._groups: dict[tuple, _Group] = {}
        self._earlier: dict[tuple, _Group] = {}
        self._input_batch: Any = None
        self._places: dict[str, int] = {}
        self._instructed: dict[int, _Request] = {}  # in this step

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._requests.pop(req_idx, None)
        return False  # until `begin` finds an instruction for it

    def begin(self, step: StepInput, input_batch: Any) -> list[int]:
        """Return the slots whose logits will change in this step."""
        self._input_batch = input_batch
        self._places = places = {req_id: place for place, req_id in enumerate(input_batch.req_ids)}
        slots = input_batch.idx_mapping_np.tolist()
        self._instruct({slots[places[i]]: (i, change) for i, change in step.changes.items()})
        instructed = (slots[places[req_id]] for req_id in step.instructed)
        self._instructed = {slot: self._requests[slot] for slot in instructed}
        self._earlier, self._groups = self._groups, {}
        return list(self._instructed)

    @property
    def reads_raw(self) -> bool:
        return any(request.reads_raw for request in self._instructed.values())

    def keep_raw(self, logits: torch.Tensor) -> None:
        """Copy only the rows that will be read, since the budget has counted no others."""
        bounds = self._input_batch.cu_num_logits_np
        counts: dict[int, int] = {}  # of rows, by place in the batch
        for request in self._instructed.values():
            if request.reads_raw:
                place = self._places[request.id]
                counts[place] = bounds[place + 1] - bounds[place] if request.takes_drafts else 1
                for follower in request.instruction.followers:
                    counts.setdefault(self._places.get(follower, place), 1)
        counts = dict(sorted(counts.items()))  # a group with every row reads them in this order
        places = self.xp.load(np.repeat(list(counts), list(counts.values())))
        offsets = self.xp.load(np.concatenate([np.arange(count) for count in counts.values()]))
        starts = self._input_batch.cu_num_logits.long()
        rows = torch.minimum(starts[places] + offsets, starts[places + 1] - 1)
        self._raw = logits.index_select(0, rows)
        self._raw_rows = rows.new_zeros(len(logits))
        self._raw_rows[rows] = torch.arange(len(rows), device=rows.device)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if not self._instructed:
            return logits
        # With many drafts, vLLM verifies a run of requests at a time.
        first = self._input_batch.idx_mapping_np.tolist().index(ctx.idx_mapping_np[0])
        starts = self._input_batch.cu_num_logits_np[first:].tolist()
        by_shape: defaultdict[bytes, dict[_Request, int]] = defaultdict(dict)
        for index, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if request := self._instructed.get(slot):
                count = starts[index + 1] - starts[index] if request.takes_drafts else 1
                by_shape[request.shape][request] = count
        for members in by_shape.values():
            key = tuple(members.items())
            group = self._earlier.get(key) or _Group(self.xp, members, self._vocab_size)
            self._groups[key] = group
            self._transform(group, logits, ctx, starts[0])
        return logits

    def finish(self, sampled: torch.Tensor) -> dict[ReadoutKey, torch.Tensor]:
        """Give followers their leader's token, in `sampled`, and return the readouts."""
        results = {}
        for group in self._groups.values():
            # After a rejected draft, the rest of a request's tokens are not defined.
            tokens = sampled[group.places, group.offsets]
            readouts, states = group.batch.finish(
                tokens.long().clamp(0, self._vocab_size - 1)[:, None]
            )
            if readouts is not None:
                results[group.key] = readouts
            if states is not None:
                self._states[group.slots, : group.num_states] = states
            for places in group.followers:
                sampled[places, 0] = tokens
        self._raw, self._input_batch, self._instructed, self._earlier = None, None, {}, {}
        return results

    def _instruct(self, changes: dict[int, tuple[str, Instruction]]) -> None:
        states = {}
        for slot, (req_id, instruction) in changes.items():
            sampling = instruction.sampling
            shape = msgspec.msgpack.encode(shape_of(sampling))
            traits = takes_drafts(sampling), reads_raw(sampling)
            self._requests[slot] = _Request(req_id, slot, instruction, shape, *traits)
            if values := instruction.states:
                states[slot] = values + (0.0,) * (MAX_STATES - len(values))
        if states:
            slots = self.xp.load(np.array(list(states)))
            self._states[slots] = self.xp.load(np.array(list(states.values()), np.float32))

    def _transform(self, group: _Group, logits: torch.Tensor, ctx: Any, first_row: int) -> None:
        starts, batch = self._input_batch.cu_num_logits.long(), group.batch
        places = [self._places[request.id] for request in group.requests]
        group.places = self.xp.load(np.repeat(places, group.counts))
        first = starts[group.places]
        group.offsets = torch.minimum(group.drafts, starts[group.places + 1] - first - 1)
        group.followers = [self._follower_places(group, i) for i in range(group.num_followers)]
        in_step = first + group.offsets
        rows = in_step - first_row

        # A group with every row needs no copy, unless a program could read them after sampling.
        has_all = self._knows_rows and len(rows) == self._input_batch.cu_num_logits_np[-1]
        has_all &= not group.requests[0].instruction.sampling.programs
        inputs = Inputs(length=ctx.pos[rows].long()[:, None] + 1)
        if group.requests[0].reads_raw:
            inputs.raw = self._raw.float() if has_all else self._read_raw(in_step)
        if group.num_states:
            inputs.states = self._states[group.slots, : group.num_states]
        inputs.followers = [self._read_raw(starts[places]) for places in group.followers]
        if batch.reads_context:
            lengths = self._input_batch.seq_lens_cpu_upper_bound.numpy()
            width = max(batch.window, int(lengths[places].max()))
            inputs.context = self._context(group, ctx, rows, inputs.length, width)
        elif batch.window:
            inputs.context = self._context(group, ctx, rows, inputs.length, batch.window)

        result = batch.transform(logits if has_all else logits.index_select(0, rows), inputs)
        if group.sharpness is not None:
            result = result * group.sharpness
        if group.greedy is not None:
            others = self.xp.arange(result.shape[1]) != result.argmax(1, keepdim=True)
            result = result.masked_fill(others & group.greedy, -math.inf)
        if result is not logits:
            logits.index_copy_(0, rows, result)

    def _read_raw(self, rows: torch.Tensor) -> torch.Tensor:
        return self._raw[self._raw_rows[rows]].float()

    def _follower_places(self, group: _Group, index: int) -> torch.Tensor:
        """A leader stands in for a follower that missed the step. The engine drops that draw."""
        places = self._places
        found = [places.get(r.instruction.followers[index], places[r.id]) for r in group.requests]
        return self.xp.load(np.array(found))

    def _context(
        self, group: _Group, ctx: Any, rows: torch.Tensor, lengths: torch.Tensor, width: int
    ) -> torch.Tensor:
        """Each row's last `width` tokens. Drafts are not yet among a request's own."""
        back = width - 1 - self.xp.arange(width)
        positions = lengths - 1 - back
        columns = positions.clamp(0, self._tokens.shape[1] - 1)
        tokens = self._tokens[group.slots[:, None], columns].long()
        if (recent := min(width, int(group.counts.max()) - 1)) > 0:
            back = back[:, -recent:]
            drafts = ctx.input_ids[(rows[:, None] - back).clamp(min=0)].long().clamp(min=0)
            is_draft = back < group.offsets[:, None]
            tokens[:, -recent:] = torch.where(is_draft, drafts, tokens[:, -recent:])
        return tokens.masked_fill_(positions < 0, -1)

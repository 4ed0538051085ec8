"""The logits processor on layouts of draft rows that the engines of the other tests never make."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from vllm_aici.backends.vllm.engine.decoding.instructions import Conditions, rows_by_request
from vllm_aici.backends.vllm.worker.messages import Instruction, StepInput
from vllm_aici.backends.vllm.worker.processor import ProgramProcessor
from vllm_aici.logits.expression import Expr
from vllm_aici.logits.lowering import lower
from vllm_aici.protocol import Sampling

SIZE = 16
# Each request's slot, its tokens, and its drafts. "plain" gets no instruction.
REQUESTS = {
    "a": (2, [1, 2], [3, 4, 5]),
    "plain": (0, [6], [7]),
    "b": (3, [8, 9, 10, 11], []),
    "c": (1, [12], [13, 14]),
}


@pytest.mark.parametrize(
    ("chunks", "most_verified"), [([(0, 4)], 3), ([(0, 1), (1, 3), (3, 4)], 3), ([(0, 4)], 1)]
)
def test_each_row_sees_the_drafts_before_it(chunks, most_verified):
    """vLLM may verify a few requests at a time, or fewer drafts than its host knows of."""
    x, context = Expr("logits", SIZE), Expr("context", SIZE)
    program = lower(x.scatter_reduce(context, 100, "sum"), {"last": context[-1].float()}, "")
    sampling = Sampling(track=True, programs=(program,))
    tokens, rows, counts = torch.full((4, 8), 15, dtype=torch.int32), [], []
    for name, (slot, own, drafts) in REQUESTS.items():
        tokens[slot, : len(own)] = torch.tensor(own)
        counts.append(1 + min(len(drafts), most_verified))
        rows += [(name, own + drafts[:n]) for n in range(counts[-1])]
    planned = np.cumsum([0, *(1 + len(drafts) for _, _, drafts in REQUESTS.values())])
    starts = np.cumsum([0, *counts])
    batch = SimpleNamespace(
        req_ids=list(REQUESTS),
        idx_mapping_np=np.array([slot for slot, _, _ in REQUESTS.values()]),
        cu_num_logits=torch.tensor(starts, dtype=torch.int32),
        cu_num_logits_np=planned,
        seq_lens_cpu_upper_bound=torch.tensor([len(a + b) for _, a, b in REQUESTS.values()]),
    )
    states = SimpleNamespace(device="cpu", vocab_size=SIZE, max_num_reqs=4, all_token_ids=tokens)
    processor = ProgramProcessor(SimpleNamespace(num_speculative_tokens=3), states)
    changes = dict.fromkeys("abc", Instruction(sampling))
    processor.begin(StepInput([], None, list(changes), changes), batch)
    raw = torch.rand(len(rows), SIZE, generator=torch.Generator().manual_seed(0))
    processor.keep_raw(raw)
    logits = raw.clone()
    for first, end in chunks:
        span = slice(starts[first], starts[end])
        inputs = torch.tensor([[seen[-1], len(seen) - 1] for _, seen in rows[span]])
        slots = batch.idx_mapping_np[first:end]
        processor.apply(logits[span], LogitsContext(None, None, slots, None, *inputs.T, None))
    readouts = rows_by_request(processor.finish(torch.arange(4).repeat(4, 1)))

    for index, (name, seen) in enumerate(rows):
        raised = (logits[index] > 50).nonzero().flatten().tolist()
        assert raised == ([] if name == "plain" else seen)
        if name != "plain":
            offset = len(seen) - len(REQUESTS[name][1])
            draw = Conditions([None] * 4, sampling, readouts[name]).draws([0, 1, 2, 3], SIZE)[
                offset
            ]
            assert draw.readout.step.observed == {"last": seen[-1]}
            assert draw.readout.step.logprob == pytest.approx(raw[index].log_softmax(0)[offset])


def test_a_batch_that_is_all_tracked_reads_each_row_for_its_own_request():
    """Its logits are not copied, and its instructions come in another order than its rows."""
    slots, starts = np.array([2, 0, 1]), np.array([0, 1, 3, 4])
    batch = SimpleNamespace(req_ids=list("abc"), idx_mapping_np=slots, cu_num_logits_np=starts)
    batch.cu_num_logits = torch.tensor(starts)
    states = SimpleNamespace(device="cpu", vocab_size=SIZE, max_num_reqs=3, all_token_ids=None)
    processor = ProgramProcessor(SimpleNamespace(num_speculative_tokens=0), states)
    changes = dict.fromkeys("cab", Instruction(sampling := Sampling(track=True)))
    processor.begin(StepInput([], None, list(changes), changes), batch)
    raw = torch.rand(4, SIZE, generator=torch.Generator().manual_seed(0))
    processor.keep_raw(logits := raw.clone())
    logits[:, 1:] = -torch.inf
    processor.apply(logits, SimpleNamespace(idx_mapping_np=slots, pos=torch.arange(4)))
    readouts = rows_by_request(processor.finish(torch.zeros(3, 2, dtype=torch.int64)))

    steps = [
        draw.readout.step
        for name, count in zip("abc", np.diff(starts), strict=True)
        for draw in Conditions([None] * 2, sampling, readouts[name]).draws([0] * count, SIZE)
    ]
    expected = pytest.approx(raw.log_softmax(1)[:, 0].tolist())
    assert [step.logprob for step in steps] == expected
    assert [step.log_kept_mass for step in steps] == expected

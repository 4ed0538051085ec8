"""The model's distribution within a mask, which a request with a format lists."""

import numpy as np
import pytest

from vllm_aici.logits.arrays import NumpyArrays
from vllm_aici.logits.batch import Batch
from vllm_aici.logits.evaluator import Inputs
from vllm_aici.logits.readouts import decode
from vllm_aici.protocol import Bias, Sampling


@pytest.mark.parametrize("count", [0, 2])
def test_it_is_read_after_the_mask_and_before_a_bias(count):
    raw = np.log(np.array([[0.5, 0.1, 0.3, 0.1]], np.float32))
    bias = Bias(np.int32(1).tobytes(), np.float32(9).tobytes())
    sampling = Sampling(bias=bias, track=True, top=1, top_in_mask=count)
    batch = Batch(NumpyArrays(), [sampling], [0], 4)
    batch.transform(np.where([False, True, True, False], raw, -np.inf), Inputs(raw=raw))
    rows, _ = batch.finish(np.array([[1]]))
    step = decode(sampling, 1, rows[0].tolist(), 4).step
    assert np.exp([step.logprob, step.log_mask_mass]) == pytest.approx([0.1, 0.4])
    assert [token for token, _ in step.top + step.top_in_mask] == [0, 2, 1][: 1 + count]

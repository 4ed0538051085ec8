"""Runs what the plugin needs on made-up tensors, so that no request waits for a kernel to load."""

from array import array
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from vllm_aici.logits.arrays import TorchArrays
from vllm_aici.logits.batch import Batch
from vllm_aici.logits.evaluator import Inputs
from vllm_aici.logits.expression import Expr, keyed_hash, where
from vllm_aici.logits.lowering import lower
from vllm_aici.protocol import Bias, Sampling, mask_bytes


@torch.inference_mode()
def warm_up(runner: Any, xp: TorchArrays) -> None:
    vocab_size, most = runner.vocab_size, runner.max_num_reqs
    _evaluate_a_program(xp, vocab_size)
    # On a GPU, vLLM has warmed up its own kernels for masks and copies. Made-up tensors could
    # compile other variants of them, which its JIT monitor may treat as an error.
    if runner.device.type != "cpu":
        return
    if not runner.vllm_config.kernel_config.enable_jit_warmup:
        # As under --enforce-eager. vLLM would still compile its sampler's functions, on first use:
        # a controller's first `score` or `min_p` would stall every request for many seconds.
        runner.sample_tokens = torch.compiler.set_stance("force_eager")(runner.sample_tokens)
    for power in range((most - 1).bit_length() + 1):
        size = min(1 << power, most)
        starts = torch.arange(size + 1, dtype=torch.int32)
        batch = SimpleNamespace(req_ids=[str(i) for i in range(size)], cu_num_logits=starts)
        logits = torch.zeros(size, vocab_size, dtype=runner.model_config.head_dtype)
        bitmask = np.full((size * runner.decode_query_len, mask_bytes(vocab_size) // 4), -1, "i4")
        runner.structured_outputs_worker.apply_grammar_bitmask(
            logits, batch, batch.req_ids, bitmask
        )
        copies = [(block, size + block) for block in range(size)]
        copy_kv_cache_blocks_inplace([torch.zeros(2 * size, 64)], 2 * size, copies)


def _evaluate_a_program(xp: TorchArrays, vocab_size: int) -> None:
    """torch compiles none of these operations, but a GPU loads each on first use."""
    x, context, ids = (Expr(op, vocab_size) for op in ("logits", "context", "ids"))
    penalty = 1.5 ** context.repeat_lengths(2) + x.softmax().sort().values.cumsum().std()
    y = x.scatter_reduce(context, x[context] - penalty, "amin")
    y = where(keyed_hash(b"", [context[-1], ids], x) < x.entropy(), y, y.abs().min(), x)
    bias = Bias(array("i", [0]).tobytes(), array("f", [1]).tobytes())
    sampling = Sampling(bias=bias, track=True, entropy=True, top=2, programs=(lower(y, {}, ""),))
    batch = Batch(xp, [sampling] * 2, [0, 0], vocab_size)
    logits, tokens = xp.load(np.zeros((2, vocab_size), np.float32)), xp.load(np.ones((2, 4), "i8"))
    batch.transform(xp.copy(logits), Inputs(raw=logits, context=tokens))
    batch.finish(tokens[:, :1])

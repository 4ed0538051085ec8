"""A llama.cpp context: forward passes, and the cache's sequences, here called slots."""

import os
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_aici.backends.llamacpp.options import LlamaOptions
from vllm_aici.vocabulary.gguf import llama, load_model, take_error


class Chunk(NamedTuple):
    slot: int
    position: int  # of the first token, which must follow what the slot holds
    tokens: list[int]
    num_rows: int  # how many of the last tokens need their logits


class Llama:
    def __init__(self, path: Path, options: LlamaOptions) -> None:
        llama.llama_backend_init()
        if options.n_gpu_layers > 0 and not llama.llama_supports_gpu_offload():
            raise ValueError("--n-gpu-layers needs a GPU, and a llama-cpp-python built for it")
        model_params = llama.llama_model_default_params()
        model_params.n_gpu_layers = options.n_gpu_layers
        self.model = model = load_model(path, model_params)
        self._resources = resources = ExitStack()
        resources.callback(llama.llama_model_free, model)
        weakref.finalize(self, resources.close).atexit = False
        self.options = options
        self.uses_gpu = options.n_gpu_layers != 0 and llama.llama_supports_gpu_offload()
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.max_model_len = min(options.ctx_size, llama.llama_model_n_ctx_train(model))
        self._window = llama.llama_model_n_swa(model)
        self.is_recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(
            model
        )

        params = llama.llama_context_default_params()
        params.n_batch = options.prefill_chunk + options.parallel
        # llama.cpp would cut the batch size down to a smaller context.
        params.n_ctx = max(options.ctx_size, params.n_batch)
        params.n_seq_max = options.parallel
        params.n_threads = params.n_threads_batch = options.threads or _default_threads()
        params.kv_unified = True  # so that sequences share the cells of a common prefix
        params.swa_full = True
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise ValueError(f"{path} is not a decoder that writes one token after another")
        self.context = llama.llama_init_from_model(model, params)
        if not self.context:
            raise ValueError(f"cannot make a cache of {params.n_ctx} tokens: {take_error()}")
        resources.callback(llama.llama_free, self.context)
        self._memory = llama.llama_get_memory(self.context)
        self._batch = llama.llama_batch_init(params.n_batch, 0, 1)
        resources.callback(llama.llama_batch_free, self._batch)
        if not self._memory:
            raise ValueError(f"{path} is an embedding model, which writes no text")

    def decode(self, chunks: list[Chunk]) -> list[list[np.ndarray]]:
        """One forward pass. Each chunk's rows are valid until the next."""
        batch, size, wanted = self._batch, 0, []
        for slot, position, tokens, num_rows in chunks:
            end = size + len(tokens)
            wanted.append(range(end - num_rows, end))
            for index, token in enumerate(tokens, size):
                batch.token[index], batch.pos[index] = token, position + index - size
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, slot
                batch.logits[index] = index >= end - num_rows
            size = end
        batch.n_tokens = size
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {take_error()}")
        return [[self._row(index) for index in indices] for indices in wanted]

    def can_resume(self, slot: int, held: int, length: int) -> bool:
        """Whether decoding can go on after the first `length` of the `held` tokens in `slot`."""
        if length == held or self.is_recurrent:
            return length == held
        # Cells that have left a sliding window may have been given to other tokens since.
        oldest = max(0, length - self._window) if self._window else 0
        return 0 <= llama.llama_memory_seq_pos_min(self._memory, slot) <= oldest

    def truncate(self, slot: int, length: int) -> bool:
        """Return false, with nothing removed, where the cache cannot be cut there."""
        return llama.llama_memory_seq_rm(self._memory, slot, length or -1, -1)

    def copy(self, source: int, target: int, length: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def close(self) -> None:
        self._resources.close()

    def _row(self, index: int) -> np.ndarray:
        pointer = llama.llama_get_logits_ith(self.context, index)
        return np.ctypeslib.as_array(pointer, (self.vocab_size,))


def _default_threads() -> int:
    """Past a few, half of the CPUs are usually second threads of a core, which only slow it."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(count or 1, 4), (count or 1) // 2)

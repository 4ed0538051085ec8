"""A stand-in for vLLM's executor that keeps a GPU's time and computes nothing.

As on a GPU, a call only queues work. A forward pass starts when the last step has sampled, and
samples once it is over and its mask is in. The queue is a pair of timestamps rather than a thread,
which would compete with the engine for the interpreter's lock.
"""

import time
from concurrent.futures import Future
from typing import Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from aici_bench.simulation.model import Model
from vllm_aici.backends.vllm.worker.messages import ReadoutKey, StepInput
from vllm_aici.protocol import Sampling

# About what an 8B model takes on one large GPU.
STEP_S = 0.010
POSITION_S = 40e-6
BLOCK_SIZE = 16
NUM_BLOCKS = 1 << 15


class _Pending(Future):
    def __init__(self, value: Any, ready_at: float = 0.0) -> None:
        super().__init__()
        self.set_result(value)
        self._ready_at = ready_at

    def done(self) -> bool:
        return time.perf_counter() >= self._ready_at

    def result(self, timeout: float | None = None) -> Any:
        if (remaining := self._ready_at - time.perf_counter()) > 0:
            time.sleep(remaining)
        return super().result()


class Device(Executor):
    def _init_executor(self) -> None:
        tekken = cached_tokenizer_from_config(self.model_config).tokenizer
        specials = tekken.num_special_tokens
        pieces = map(tekken.id_to_byte_piece, range(specials, tekken.n_words))
        self.model = Model([b""] * specials + list(pieces))
        self.own_cpu_s = 0.0  # spent choosing tokens, which is not the engine's work
        self.last_sampling = Sampling()
        self._free_at = 0.0
        self._step = SchedulerOutput.make_empty()
        self._prefill_lengths: dict[str, int] = {}
        self._lengths: dict[str, int] = {}

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def check_health(self) -> None:
        pass

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Answer what the engine asks as it starts. There is no worker to tell anything."""
        # One layer as large as all of an 8B model, so that what the plugin reserves is little.
        spec = AttentionSpec(
            block_size=BLOCK_SIZE, num_kv_heads=256, head_size=128, dtype=torch.half
        )
        answers = {
            "get_kv_cache_layer_configs": {"attention": FullAttentionManager.layer_config(spec)},
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "determine_available_memory": NUM_BLOCKS * spec.page_size_bytes,
            "get_supported_tasks": ("generate",),
        }
        return [answers[method]] if method in answers else []

    def take_draft_token_ids(self) -> None:
        """Drafts stay on the device, where `sample_tokens` accepts them all."""

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._prefill_lengths.pop(request_id, None)
            self._lengths.pop(request_id, None)
        if not scheduler_output.total_num_scheduled_tokens:
            return _Pending(EMPTY_MODEL_RUNNER_OUTPUT)
        pass_s = STEP_S + POSITION_S * scheduler_output.total_num_scheduled_tokens
        self._free_at = max(self._free_at, time.perf_counter()) + pass_s
        self._step = scheduler_output
        return _Pending(None)

    def sample_tokens(self, grammar_output: GrammarOutput | None, non_block: bool = False) -> Any:
        self._free_at = max(self._free_at, time.perf_counter())
        start = time.thread_time()
        pending = _Pending(self._sample(self._step, grammar_output), self._free_at)
        self.own_cpu_s += time.thread_time() - start
        return pending if non_block else pending.result()

    def _sample(self, step: SchedulerOutput, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        for new in step.scheduled_new_reqs:
            self._prefill_lengths[new.req_id] = len(new.prefill_token_ids)
            self._lengths[new.req_id] = new.num_computed_tokens
        masks = {}
        if grammar is not None:
            rows = grammar.grammar_bitmask[:: 1 + self.vllm_config.num_speculative_tokens]
            masks = dict(zip(grammar.structured_output_request_ids, rows, strict=True))
        sampled = []
        for request_id, count in step.num_scheduled_tokens.items():
            end = self._lengths[request_id] = self._lengths[request_id] + count
            drafts = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            prefilled = end >= self._prefill_lengths[request_id]
            positions = range(end - drafts, end + 1) if prefilled else ()
            sampled.append([self.model.token(at, masks.get(request_id)) for at in positions])
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled)
        if isinstance(grammar, StepInput):
            self._add_readouts(grammar, output)
        return output

    def _add_readouts(self, step: StepInput, output: ModelRunnerOutput) -> None:
        """Zeros, so that the engine has the work of reading them. All runs count as alike."""
        for instruction in step.changes.values():
            self.last_sampling = instruction.sampling
        sampling, rows = self.last_sampling, 1 + self.vllm_config.num_speculative_tokens
        width = 1 + len(sampling.programs) + sampling.track * (3 + 2 * sampling.top)
        key = ReadoutKey(tuple(step.instructed), (rows,) * len(step.instructed))
        output.prompt_token_id_logprobs_dict = {key: torch.zeros(sum(key.num_rows), width)}

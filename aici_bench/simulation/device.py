"""A stand-in for vLLM's executor that keeps a GPU's time and computes nothing.

As on a GPU, a call only queues work. A forward pass starts when the last step has sampled, and
samples once it is over and its mask is in. The queue is a pair of timestamps rather than a thread,
which would compete with the engine for the interpreter's lock.
"""

import time
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput

from aici_bench.simulation.model import Model
from aici_bench.simulation.runner import Runner
from vllm_aici.backends.vllm.worker.messages import StepInput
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
        self._drafts: dict[str, list[int]] = {}
        self._runner: Runner | None = None  # with the plugin on

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def check_health(self) -> None:
        pass

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Answer what the engine asks as it starts."""
        if method == "aici_install_sampler_hook":
            self._runner = Runner(self.vllm_config)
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

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds(list(self._drafts), [drafts[:] for drafts in self._drafts.values()])

    def execute_model(self, step: SchedulerOutput, non_block: bool = False) -> Any:
        for request_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            for known in self._prefill_lengths, self._lengths, self._drafts:
                known.pop(request_id, None)
            if self._runner:
                self._runner.remove(request_id)
        for new in step.scheduled_new_reqs:
            self._prefill_lengths[new.req_id] = len(new.prefill_token_ids)
            self._lengths[new.req_id] = new.num_computed_tokens
            if self._runner:
                self._runner.add(new.req_id)
        if not step.total_num_scheduled_tokens:
            return _Pending(EMPTY_MODEL_RUNNER_OUTPUT)
        pass_s = STEP_S + POSITION_S * step.total_num_scheduled_tokens
        self._free_at = max(self._free_at, time.perf_counter()) + pass_s
        self._step = step
        if self._runner:
            self._runner.prepare(step, self._lengths)
        return _Pending(None)

    def sample_tokens(self, grammar_output: GrammarOutput | None, non_block: bool = False) -> Any:
        step, start = self._step, time.thread_time()
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), self._sample(grammar_output))
        self.own_cpu_s += (choosing_s := time.thread_time() - start)
        if self._runner:
            output.prompt_token_id_logprobs_dict = self._runner.readouts(grammar_output)
        if isinstance(grammar_output, StepInput) and grammar_output.changes:
            self.last_sampling = next(iter(grammar_output.changes.values())).sampling
        self._free_at = max(self._free_at, time.perf_counter() - choosing_s)
        pending = _Pending(output, self._free_at)
        return pending if non_block else pending.result()

    def _sample(self, grammar: GrammarOutput | None) -> list[list[int]]:
        masks, stride = {}, 1 + self.vllm_config.num_speculative_tokens
        if grammar is not None and (masked := grammar.structured_output_request_ids):
            blocks = grammar.grammar_bitmask.reshape(len(masked), stride, -1)
            masks = dict(zip(masked, blocks, strict=True))
        sampled: list[list[int]] = []
        for request_id, count in self._step.num_scheduled_tokens.items():
            verified = len(self._step.scheduled_spec_decode_tokens.get(request_id, ()))
            self._lengths[request_id] += count - verified
            if self._lengths[request_id] < self._prefill_lengths[request_id]:
                sampled.append([])
            else:
                sampled.append(self._draw(request_id, verified, masks.get(request_id)))
        return sampled

    def _draw(self, request_id: str, verified: int, masks: np.ndarray | None) -> list[int]:
        """The drafter knows the model, and guesses that the last mask will stay."""
        position, tokens = self._lengths[request_id], list[int]()
        for draft in *self._drafts.get(request_id, ())[:verified], None:
            mask = None if masks is None else masks[len(tokens)]
            tokens.append(self.model.token(position + len(tokens), mask))
            if tokens[-1] != draft:
                break
        self._lengths[request_id] = last = position + len(tokens) - 1
        if count := self.vllm_config.num_speculative_tokens:
            self._drafts[request_id] = [self.model.token(last + 1 + i, mask) for i in range(count)]
        return tokens

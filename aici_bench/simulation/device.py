"""A stand-in for vLLM's executor that keeps a GPU's time and computes nothing.

As on a GPU, a call only queues work. A forward pass starts when the last step has sampled, and
samples once it is over and its mask is in. The queue is a pair of timestamps rather than a thread,
which would compete with the engine for the interpreter's lock.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    DraftTokenIds,
    LogprobsTensors,
    ModelRunnerOutput,
)

from aici_bench import rewriting
from aici_bench.extraction import documents
from aici_bench.simulation.model import Model, Recital
from aici_bench.simulation.runner import Runner
from vllm_aici.backends.vllm.worker.messages import Reload, StepInput
from vllm_aici.protocol import Sampling

# About what an 8B model takes on one large GPU.
STEP_S = 0.010
POSITION_S = 40e-6
# Assumed, for the model runner. It takes in a request anew at each edit, and then launches kernels
# that write the state of all that came in that step.
ADMISSION_S = 50e-6
STATE_WRITE_S = 200e-6
BLOCK_COPY_S = 10e-6
BLOCK_SIZE = 16
NUM_BLOCKS = 1 << 15

# An engine would refuse speculation, which the CPU's model runner lacks. No runner is used here.
VllmConfig._validate_model_runner = lambda config: None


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


@dataclass
class _Request:
    length: int  # the positions computed
    prefill_length: int
    recital: Recital | None
    scored: Sequence[int]  # the end of its prompt, if it asks for log probabilities of that
    top: int  # and for this many of the likeliest tokens
    last_token: int = 0
    drafts: list[int] = field(default_factory=list)  # of the server's own drafter


class Device(Executor):
    def _init_executor(self) -> None:
        tekken = cached_tokenizer_from_config(self.model_config).tokenizer
        specials = tekken.num_special_tokens
        pieces = map(tekken.id_to_byte_piece, range(specials, tekken.n_words))
        texts = {document.question: document.reply for document in documents()}
        texts[rewriting.QUESTION] = rewriting.REPLY
        replies = {end: tekken.encode(text, bos=False, eos=True) for end, text in texts.items()}
        self.model = Model([b""] * specials + list(pieces), replies)
        self.own_cpu_s = 0.0  # spent choosing tokens, which is not the engine's work
        self.last_sampling = Sampling()
        self._free_at = 0.0
        self._step = SchedulerOutput.make_empty()
        self._requests: dict[str, _Request] = {}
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
        drafts = {key: each.drafts[:] for key, each in self._requests.items()}
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def execute_model(self, step: SchedulerOutput, non_block: bool = False) -> Any:
        for request_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._requests.pop(request_id, None)
            if self._runner:
                self._runner.remove(request_id)
        start = time.thread_time()
        for new in step.scheduled_new_reqs:
            self._admit(new)
        self.own_cpu_s += time.thread_time() - start
        if not step.total_num_scheduled_tokens:
            return _Pending(EMPTY_MODEL_RUNNER_OUTPUT)
        self._free_at = max(self._free_at, time.perf_counter()) + _duration_s(step)
        self._step = step
        if self._runner:
            lengths = {key: self._requests[key].length for key in step.num_scheduled_tokens}
            self._runner.prepare(step, lengths)
        return _Pending(None)

    def sample_tokens(self, grammar_output: GrammarOutput | None, non_block: bool = False) -> Any:
        step, start = self._step, time.thread_time()
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), self._sample(grammar_output))
        output.prompt_logprobs_dict = self._score()
        self.own_cpu_s += (choosing_s := time.thread_time() - start)
        if self._runner:
            output.prompt_token_id_logprobs_dict = self._runner.readouts(grammar_output)
        if isinstance(grammar_output, StepInput) and grammar_output.changes:
            self.last_sampling = next(iter(grammar_output.changes.values())).sampling
        self._free_at = max(self._free_at, time.perf_counter() - choosing_s)
        pending = _Pending(output, self._free_at)
        return pending if non_block else pending.result()

    def _admit(self, new: NewRequestData) -> None:
        tokens, params, prompt_len = new.prefill_token_ids, new.sampling_params, new.prompt_len
        recital = self.model.recital_for(new.prompt_token_ids, tokens[prompt_len:])
        if recital and isinstance(new, Reload) and new.awaits_token:
            awaited = self._requests[new.req_id].last_token
            recital.written[new.num_computed_tokens - prompt_len] = awaited
        is_scored = params.prompt_logprobs is not None
        scored = tokens[1 + (params.prompt_logprob_start or 0) :] if is_scored else ()
        self._requests[new.req_id] = _Request(
            new.num_computed_tokens, len(tokens), recital, scored, params.prompt_logprobs or 0
        )
        if self._runner:
            self._runner.add(new.req_id)

    def _sample(self, grammar: GrammarOutput | None) -> list[list[int]]:
        masks, stride = {}, 1 + self.vllm_config.num_speculative_tokens
        if grammar is not None and (masked := grammar.structured_output_request_ids):
            blocks = grammar.grammar_bitmask.reshape(len(masked), stride, -1)
            masks = dict(zip(masked, blocks, strict=True))
        step, sampled = self._step, []
        for request_id, count in step.num_scheduled_tokens.items():
            request, rows = self._requests[request_id], [*masks.get(request_id, [None] * stride)]
            verified = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            drafts = request.drafts[:verified]
            if guessed := getattr(step, "aici_drafts", {}).get(request_id):
                # A controller's draft is kept only as far as it has given masks for it.
                after = getattr(grammar, "draft_masks", {}).get(request_id, [])
                rows[1:] = [mask and np.frombuffer(mask, np.int32) for mask in after]
                drafts, verified = guessed[: len(after)], len(guessed)
            request.length += count - verified
            is_due = request.length >= request.prefill_length
            sampled.append(self._draw(request, drafts, rows) if is_due else [])
        return sampled

    def _draw(self, request: _Request, drafts: list[int], masks: list[Any]) -> list[int]:
        tokens: list[int] = []
        for draft, mask in zip([*drafts, None], masks, strict=False):
            tokens.append(self.model.token(request.length + len(tokens), mask, request.recital))
            if request.recital:
                request.recital.written.append(tokens[-1])
            if tokens[-1] != draft:
                break
        request.length, request.last_token = request.length + len(tokens) - 1, tokens[-1]
        count = self.vllm_config.num_speculative_tokens
        if request.recital and count:
            request.drafts = request.recital.looked_up(count)
        else:  # the drafter knows the prose, and guesses that the last mask will stay
            request.drafts = [self.model.token(request.length + 1 + i, mask) for i in range(count)]
        return tokens

    def _score(self) -> dict[str, LogprobsTensors]:
        """For the prompts that ended in this step. The model is nearly sure of its own prose."""
        found = {}
        for request_id in self._step.num_scheduled_tokens:
            request = self._requests[request_id]
            if len(request.scored) and request.length >= request.prefill_length:
                start = request.prefill_length - len(request.scored)
                best = [self.model.token(at, None) for at in range(start, request.prefill_length)]
                rows = zip(map(int, request.scored), best, strict=True)
                ids = torch.tensor([[token] + [first] * request.top for token, first in rows])
                is_best = ids == torch.tensor(best)[:, None]
                logprobs = torch.where(is_best, -0.1, -14.0)
                found[request_id] = LogprobsTensors(ids, logprobs, 2 - is_best[:, 0].long())
                request.scored = ()
        return found


def _duration_s(step: SchedulerOutput) -> float:
    admitted = len(step.scheduled_new_reqs)
    runner_s = ADMISSION_S * admitted + STATE_WRITE_S * bool(admitted)
    runner_s += BLOCK_COPY_S * len(step.kv_cache_block_copies or ())
    return STEP_S + POSITION_S * step.total_num_scheduled_tokens + runner_s

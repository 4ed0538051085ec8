"""vLLM's own engine loop and scheduler, with the plugin, around a model that needs no weights."""

import contextlib
import copy
import functools
import json
import queue
import tempfile
from array import array
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import msgspec
import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds, LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.engine.scripted.guests import (
    VOCAB_SIZE,
    Clock,
    ScriptedPool,
    choose,
    logprob,
    next_state,
)
from tests.engine.scripted.offloading import ScriptedOffloading
from tests.engine.scripted.recurrent import ScriptedStates
from vllm_aici import protocol as p
from vllm_aici import wire
from vllm_aici.backends.vllm.compat import IS_0_35
from vllm_aici.backends.vllm.engine import carriers, driver, timing
from vllm_aici.backends.vllm.engine.scheduler import AiciScheduler
from vllm_aici.backends.vllm.worker.messages import Instruction, ReadoutKey, StepInput, drafts_of
from vllm_aici.config import Config
from vllm_aici.core.context import Context
from vllm_aici.core.events import Report, RunSpec
from vllm_aici.core.transcript import Transcript
from vllm_aici.host import loop
from vllm_aici.vocabulary import TokenizerSpec, Vocabulary

EOS = VOCAB_SIZE - 1
VOCABULARY = Vocabulary(
    TokenizerSpec(
        vocab_size=VOCAB_SIZE,
        eos_ids=(EOS,),
        tokens=(*(bytes([ord(" ") + token]) for token in range(EOS)), b""),
        special_tokens=(("<eos>", EOS),),
    )
)
MAX_STEPS = 20_000
WINDOW = 6
_LAYERS = {
    None: "FullAttention",
    "sliding_window": "SlidingWindow",
    "attention_chunk_size": "ChunkedLocalAttention",
}


@functools.cache
def model_folder():
    """A model's configuration, without weights or a tokenizer."""
    folder = tempfile.TemporaryDirectory()
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    Path(folder.name, "config.json").write_text(json.dumps(kind | sizes))
    return folder


@functools.cache
def _base_config():
    args = EngineArgs(model_folder().name, skip_tokenizer_init=True, dtype="float32")
    return args.create_engine_config()


@dataclass(frozen=True)
class Mode:
    in_flight: int = 1  # above 1, scheduling is asynchronous
    drafts: int = 0
    block_size: int = 4
    spare_blocks: int = 200  # beyond those of one full context
    max_model_len: int = 40
    max_num_seqs: int = 8
    token_budget: int = 64
    caching: bool = True
    layers: tuple = ("full",)  # a KV cache group for each; see `groups`
    match_unit: int = 0  # `--prefix-match-unit`, for recurrent layers
    checkpoints: bool = False  # their kernels can save a state in the middle of a chunk
    cache: tuple = ()  # further fields of vLLM's `CacheConfig`, as pairs
    offloads: bool = False  # through vLLM's `OffloadingConnector`
    stages: int = 1  # of a pipeline
    policy: str = "fcfs"
    step_s: float = 0.01
    max_sequences: int = 0
    max_forks: int = 8
    client_index: int = 0
    own_process: bool = True  # it can then send outputs in the middle of a step
    options: tuple = ()  # further fields of `Config`, as pairs
    scheduling: tuple = ()  # further fields of vLLM's `SchedulerConfig`, as pairs

    def vllm_config(self):
        config = copy.copy(_base_config())

        def change(part, **values):
            setattr(config, part, changed := copy.copy(getattr(config, part)))
            assert all(hasattr(changed, name) for name in values)
            vars(changed).update(values)

        change("model_config", max_model_len=self.max_model_len)
        if self.offloads:
            config.kv_transfer_config = KVTransferConfig(
                kv_connector="OffloadingConnector",
                kv_role="kv_both",
                kv_connector_extra_config={"cpu_bytes_to_use": 1 << 20},
            )
        change("parallel_config", pipeline_parallel_size=self.stages)
        change(
            "scheduler_config",
            async_scheduling=self.in_flight > 1,
            async_scheduling_depth=self.in_flight,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.token_budget,
            max_num_scheduled_tokens=None,
            enable_chunked_prefill=True,
            policy=self.policy,
            **dict(self.scheduling),
        )
        change(
            "cache_config",
            block_size=self.block_size,
            # vLLM keeps one block for itself.
            num_gpu_blocks=1
            + len(self.layers) * -(-self.max_model_len // self.block_size)
            + self.spare_blocks,
            enable_prefix_caching=self.caching,
            **dict(self.cache),
        )
        return config

    @property
    def hash_block_size(self):
        return self.match_unit or self.block_size

    @functools.cached_property
    def groups(self):
        """Each group's block size, its window, and the first position that a position reads."""
        size, chunk = self.block_size, 3 * self.block_size
        whole = -(-self.max_model_len // size) * size
        sliding = {"sliding_window": WINDOW}, lambda at: at + 1 - WINDOW
        kinds = {
            "full": (size, {}, lambda at: 0),
            "sliding": (size, *sliding),
            "sliding-large": (2 * size, *sliding),
            "chunked": (size, {"attention_chunk_size": chunk}, lambda at: at - at % chunk),
            "recurrent": (size if self.caching else whole, None, None),
        }
        return [kinds[layer] for layer in self.layers]

    def kv_cache_config(self, num_blocks):
        def recurrent(name, size):
            manager = managers.MambaManager.config(
                enable_prefix_caching=self.caching,
                num_speculative_blocks=self.drafts,
                num_prefill_checkpoint_blocks=int(self.checkpoints),
                prefill_checkpoint_alignment=1 if self.checkpoints else None,
            )
            spec = kv.MambaSpec(block_size=size, shapes=((1,),), dtypes=(torch.float32,))
            return kv.KVCacheGroup.from_layers({name: kv.KVCacheLayerConfig(manager, spec)})

        def group(name, size, window):
            if window is None:
                return recurrent(name, size)
            kind = _LAYERS[next(iter(window), None)]
            page = {"block_size": size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
            manager = getattr(managers, f"{kind}Manager").config(**window)
            layer = kv.KVCacheLayerConfig(manager, kv.AttentionSpec(**page))
            return kv.KVCacheGroup.from_layers({name: layer})

        groups = [group(str(i), size, window) for i, (size, window, _) in enumerate(self.groups)]
        interval = dict(self.cache).get("prefix_cache_retention_interval", 0)
        config = kv.KVCacheConfig(num_blocks, [], groups, prefix_cache_retention_interval=interval)
        if not IS_0_35:
            stage = kv.KVCacheStage(8 * self.block_size, frozenset(map(str, range(len(groups)))))
            config.pipeline_stages, config.global_kv_cache_groups = (stage,), tuple(groups)
        return config


@dataclass
class _Row:
    """What a worker knows of a request."""

    tokens: list[int]
    computed: int
    blocks: list[list[int]]  # for each group
    params: SamplingParams
    instruction: Instruction | None = None
    states: tuple = ()
    has_sampled: bool = False
    had_drafts: bool = False  # in its last pass


class ScriptedExecutor:
    """Each KV slot holds the tokens up to its position, and every read is checked."""

    def __init__(self, mode, clock):
        self.asleep = False
        self.passes = 0
        self._mode = mode
        self._clock = clock
        self._slots = {}
        self.offloading = ScriptedOffloading(self._slots, 2 * mode.block_size)
        self._recurrent = ScriptedStates(self._slots, mode.groups)
        self._transfers = None
        self._rows = {}
        self._batch = {}  # the drafts of each request in the last pass

    def execute_model(self, output, non_block):
        for request_id in output.finished_req_ids | (output.preempted_req_ids or set()):
            self._rows.pop(request_id, None)
        if self._mode.offloads:
            self._transfers = self.offloading.before_pass(output.kv_connector_metadata)
        if not output.total_num_scheduled_tokens:
            return _done(ModelRunnerOutput([], kv_connector_output=self._transfers))
        assert not self.asleep, "a forward pass after the pause was complete"
        self.passes += 1
        self._update_rows(output)
        self._copy_blocks(output.kv_cache_block_copies or [])
        self._batch, reads = {}, []
        for request_id in output.num_scheduled_tokens:
            self._recurrent.check(self._rows[request_id])
        checkpoints = getattr(output, "mamba_prefill_checkpoints", None)
        self._recurrent.write_checkpoints(checkpoints or {}, self._rows)
        for request_id, count in output.num_scheduled_tokens.items():
            row = self._rows[request_id]
            drafts = self._drafts(row, output.scheduled_spec_decode_tokens.get(request_id, ()))
            drafts = drafts_of(output).get(request_id, drafts)
            tokens, end = bytes(row.tokens + drafts), row.computed + count
            assert end <= min(len(tokens), self._mode.max_model_len)
            for table, (size, _, first_read) in zip(row.blocks, self._mode.groups, strict=True):
                for position in range(max(0, first_read(row.computed)), end) if first_read else ():
                    slot = table[position // size], position % size
                    if position >= row.computed:
                        self._slots[slot] = tokens[: position + 1]
                    reads.append((slot, tokens[: position + 1]))
            self._recurrent.write(row, end, end > len(row.tokens))
            self._batch[request_id] = drafts if end >= len(row.tokens) else None
            row.computed = min(end, len(row.tokens))
        # A request may read a block that another one fills in the same pass.
        for slot, prefix in reads:
            assert self._slots.get(slot) == prefix, f"wrong KV at position {len(prefix) - 1}"
        return _done(None)

    def sample_tokens(self, grammar, non_block=False):
        masks, self._instructed = {}, ()
        if isinstance(grammar, StepInput):
            self._instructed = grammar.instructed
            for request_id, instruction in grammar.changes.items():
                self._rows[request_id].instruction = instruction
                self._rows[request_id].states = instruction.states
        if grammar and grammar.structured_output_request_ids:
            ids, stride = grammar.structured_output_request_ids, 1 + self._mode.drafts
            assert set(ids) <= set(self._batch)
            assert grammar.grammar_bitmask.shape == (len(ids) * stride, VOCAB_SIZE // 32)
            masks = dict(zip(ids, grammar.grammar_bitmask.reshape(len(ids), stride), strict=True))
        masks = {name: [row.tobytes() for row in rows] for name, rows in masks.items()}
        for request_id, drafts in self._batch.items() if not self._mode.drafts else ():
            if drafts:
                after = getattr(grammar, "draft_masks", {}).get(request_id, [])
                masks[request_id] = masks.get(request_id, [None]) + after
                self._batch[request_id] = drafts[: len(after)]
        output = ModelRunnerOutput(list(self._batch), kv_connector_output=self._transfers)
        self._before = {request_id: self._rows[request_id].tokens[:] for request_id in self._batch}
        for request_id, drafts in self._batch.items():
            tokens = [] if drafts is None else self._sample(request_id, drafts, masks, output)
            output.sampled_token_ids.append(tokens)
        sampled = dict(zip(self._batch, output.sampled_token_ids, strict=True))
        for leader in self._instructed:
            for follower in filter(sampled.get, self._rows[leader].instruction.followers):
                self._rows[follower].tokens[-1] = sampled[follower][0] = sampled[leader][0]
        self._clock.now += self._mode.step_s
        return _done(output) if non_block else output

    def take_draft_token_ids(self):
        ids = [request_id for request_id, row in self._rows.items() if row.has_sampled]
        slots = range(self._mode.drafts)
        return DraftTokenIds(ids, [self._drafts(self._rows[i], slots) for i in ids])

    def _sample(self, request_id, drafts, masks, output):
        row = self._rows[request_id]
        told = row.instruction if request_id in self._instructed else Instruction(p.Sampling())
        sampling = told.sampling
        temperature = told.sharpness and row.params.temperature / told.sharpness
        banned = sampling.bias and array("i", sampling.bias.ids)[0]
        prefix = row.tokens[:]
        if (start := row.params.prompt_logprob_start) is not None:
            scores = [[logprob(prefix[:i], prefix[i])] for i in range(start + 1, len(prefix))]
            ids = torch.tensor(prefix[start + 1 :])[:, None]
            tensors = LogprobsTensors(ids, torch.tensor(scores), None)
            output.prompt_logprobs_dict[request_id] = tensors
        states = [int(state) for state in row.states] if told.states else []
        mixed_in = [t for i in told.followers for t in self._before.get(i, ())] + states
        for index, draft in enumerate([*drafts, None]):
            mask = masks[request_id][index] if request_id in masks else None
            row.tokens.append(choose(row.tokens + mixed_in, mask, temperature, banned))
            if row.tokens[-1] != draft:
                break
        row.computed, row.has_sampled = len(row.tokens) - 1, True
        self._recurrent.accept(row, len(prefix))
        tokens = row.tokens[len(prefix) :]
        readouts = []
        for index, token in enumerate(tokens):
            before, top = prefix + tokens[:index], list(range(sampling.top))
            tracked = [0, *top, *(logprob(before, t) for t in top), logprob(before, token)]
            peaks = [0] * (bool(sampling.bias) + len(sampling.programs))
            row.states = [next_state(state, token) for state in states]
            readouts.append(peaks + states + tracked * sampling.track + row.states)
        if sampling.bias or sampling.track or sampling.programs:
            key = ReadoutKey((request_id,), (len(tokens),))
            output.prompt_token_id_logprobs_dict[key] = torch.tensor(readouts)
        return tokens

    def _drafts(self, row, scheduled):
        """Mostly right if there is no mask. vLLM's padding of a new request is never right."""
        tokens = row.tokens[:]
        for _ in scheduled:
            token = choose(tokens, None, row.params.temperature)
            right = token % 4 and row.has_sampled
            tokens.append(token if right else VOCAB_SIZE)
        return tokens[len(row.tokens) :]

    def _update_rows(self, output):
        for new in output.scheduled_new_reqs:
            tokens, blocks = list(new.prefill_token_ids), [list(ids) for ids in new.block_ids]
            if getattr(new, "awaits_token", False):
                tokens[new.num_computed_tokens] = self._rows[new.req_id].tokens[-1]
            row = _Row(tokens, new.num_computed_tokens, blocks, new.sampling_params)
            self._rows[new.req_id] = row
        cached = output.scheduled_cached_reqs
        for request_id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, ids in zip(self._rows[request_id].blocks, blocks or (), strict=False):
                table += ids
        assert len(self._rows) <= self._mode.max_num_seqs

    def _copy_blocks(self, copies):
        sources, targets = ({pair[i] for pair in copies} for i in (0, 1))
        assert not sources & targets and len(targets) == len(copies), "chained block copies"
        for source, target in copies:
            for offset in range(2 * self._mode.block_size):
                self._slots[target, offset] = self._slots.get((source, offset))


def _done(result):
    future = Future()
    future.set_result(result)
    return future


@dataclass
class Client:
    """What the sender of one request has been told."""

    id: str
    prompt: list[int]
    transcript: Transcript | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    asks: list[int] = field(default_factory=list)
    last: object = None  # the output that finished it
    ended_at: float = 0.0
    aborted: bool = False

    @property
    def done(self):
        return self.aborted or self.last is not None

    @property
    def result(self):
        return self.transcript.result("scripted")


class Engine(EngineCore):
    """Inherits `step` and `step_with_batch_queue`, and nothing that loads a model."""

    def __init__(self, mode):
        self.mode = mode
        self.clock = Clock()
        self.clients = {}
        self.finished_ids = set()
        self.gauges = {}  # as the API process last heard
        self.stats = []  # with the index of the API process that they went to
        self.vllm_config = config = mode.vllm_config()
        self._patches = contextlib.ExitStack()
        for module in carriers, driver, loop, timing:
            self._patches.enter_context(mock.patch.object(module, "time", self.clock))

        options = Config(
            max_forks=mode.max_forks, max_sequences=mode.max_sequences, **dict(mode.options)
        )
        options = options.sized_for(mode.max_num_seqs, mode.max_model_len)
        self.model_executor = ScriptedExecutor(mode, self.clock)
        base = AsyncScheduler if mode.in_flight > 1 else Scheduler
        self.scheduler = AiciScheduler.on_top_of(base)(
            Context(options, VOCABULARY, mode.max_model_len),
            functools.partial(ScriptedPool, self.clock),
            lambda: None,
            self._receive if mode.own_process else None,
            self.model_executor.take_draft_token_ids,
            vllm_config=config,
            kv_cache_config=mode.kv_cache_config(config.cache_config.num_gpu_blocks),
            structured_output_manager=StructuredOutputManager(config),
            block_size=max(size for size, *_ in mode.groups),
            hash_block_size=mode.hash_block_size,
            include_finished_set=True,
            collect_stats=True,
        )
        # As n-gram speculation sets it, whose drafter has no KV of its own.
        self.scheduler.num_spec_tokens = mode.drafts
        self.aici = self.scheduler.aici
        self.aici.sequences.drafts.enabled &= not mode.drafts
        self.pool = self.aici.supervisor.pool

        init_none_hash(sha256)
        hasher = get_request_block_hasher(mode.hash_block_size, sha256)
        self._hasher = hasher if mode.caching else None
        self.async_scheduling = mode.in_flight > 1
        self.batch_queue_size = config.max_concurrent_batches
        self.batch_queue = deque() if self.batch_queue_size > 1 else None
        self.step_fn = self.step if self.batch_queue is None else self.step_with_batch_queue
        self.check_for_draft_tokens = mode.drafts > 0
        self.aborts_queue = queue.Queue()
        self.deferred_step = self._weight_version = None
        self.collect_stats = self.log_stats = False
        self.is_mm_encoder_only = self.is_pooling_model = False
        self._pp_admission = False
        self.prefill_schedule_interval = config.scheduler_config.prefill_schedule_interval
        self.num_executed_steps = 0

    def close(self):
        self.scheduler.shutdown()
        self._patches.close()

    def log_error_detail(self, scheduler_output):
        return contextlib.nullcontext()

    def plain(self, prompt, max_tokens, priority=0):
        return self._submit(Client(f"plain-{len(self.clients)}", prompt), max_tokens, priority)

    def run(self, script, prompt, max_tokens=None, priority=0, reply=False, logprobs=None):
        """Start a run. With no script it has no controller."""
        name = f"run-{len(self.clients)}"
        program = script and p.Program("python", "main.py")
        self.pool.scripts[name] = script
        client = Client(name, prompt, None if reply else Transcript(name, prompt, VOCABULARY))
        spec = RunSpec(program, name, "" if reply else name, reply, not reply, not prompt)
        stack = p.Stack(options=p.ReplyOptions(logprobs=logprobs))
        spec = msgspec.structs.replace(spec, stack=stack)
        extra_args = {carriers.SPEC_KEY: msgspec.msgpack.encode(spec)}
        return self._submit(client, max_tokens, priority, extra_args)

    def answer(self, client):
        while client.asks:
            self.aici.host.answer(client.id, client.asks.pop(), b"null")

    def expire_asks(self):
        for timer in self.aici.supervisor._timers.values():
            timer.function(*timer.args)

    @property
    def has_work(self):
        return self.scheduler.has_requests() or bool(self.batch_queue)

    def turn(self):
        """One turn of the engine's busy loop."""
        if not self.has_work:
            return
        outputs, executed = self.step_fn()
        self.post_step(executed)
        self.clock.now += 0 if executed else 0.001
        for client_index, batch in (outputs or {}).items():
            self._receive(client_index, batch)

    def turn_until(self, condition):
        for _ in range(MAX_STEPS):
            if condition():
                return
            assert self.has_work, "the engine went idle too soon"
            self.turn()
        raise AssertionError("livelock")

    def settle(self):
        self.turn_until(lambda: not self.has_work)

    def finish(self):
        """Answer every `ask` until all is done, and check that everything has come back."""
        self.settle()
        while asking := [client for client in self.clients.values() if client.asks]:
            for client in asking:
                self.answer(client)
            self.settle()
        assert [client.id for client in self.clients.values() if not client.done] == []
        assert self.finished_ids == set(self.clients)
        states, supervisor = self.aici.sequences, self.aici.supervisor
        assert not (self.scheduler.requests or self.aici.carriers or self.pool.live)
        assert not (
            states.by_sequence or states.by_segment or states.prefills.pending or states.pins._held
        )
        assert not (supervisor.queue or supervisor._guests or supervisor._timers)
        assert self.aici.context.num_sequences == 0 and not any(self.gauges.values())
        blocks = self.scheduler.kv_cache_manager.block_pool
        assert blocks.get_num_free_blocks() == blocks.num_gpu_blocks - 1

    def _submit(self, client, max_tokens, priority, extra_args=None):
        prompt = client.prompt or [0]
        room = self.mode.max_model_len - len(prompt)
        params = SamplingParams(
            max_tokens=min(max_tokens or room, room), temperature=0.0, extra_args=extra_args
        )
        self.clients[client.id] = client
        order = {"arrival_time": len(self.clients), "priority": priority}
        order["client_index"] = self.mode.client_index
        self.add_request(
            Request(client.id, prompt, params, None, block_hasher=self._hasher, **order)
        )
        return client

    def _receive(self, client_index, batch):
        assert client_index in (0, self.mode.client_index), "a segment's output left the engine"
        if batch.scheduler_stats:
            self.stats.append((client_index, batch.scheduler_stats))
        self.finished_ids |= batch.finished_requests or set()
        for index, output in enumerate(batch.outputs):
            if output.request_id == carriers.METRICS_KEY:
                _, self.gauges, _ = output.kv_transfer_params[carriers.METRICS_KEY]
            else:
                packed = None if IS_0_35 else batch.packed_logprobs
                rows = output.new_logprobs if IS_0_35 else packed and packed.slice_request(index)
                self._deliver(self.clients[output.request_id], output, rows)

    def _deliver(self, client, output, rows):
        assert client.last is None, "an output after the last"
        if output.finished:
            client.last, client.ended_at = output, self.clock.now
        if client.id.startswith("plain"):
            for token in output.new_token_ids:
                assert token == choose(client.prompt + client.tokens), "wrong plain token"
                client.tokens.append(token)
        elif client.transcript is None:
            client.tokens += output.new_token_ids
            if rows:
                client.logprobs += rows.logprobs[:, 0].tolist()
        elif output.kv_transfer_params:
            _, report = output.kv_transfer_params[carriers.REPORT_KEY]
            events = client.transcript.add(msgspec.msgpack.decode(report, type=Report))
            client.asks += [event.ask_id for event in events if isinstance(event, wire.AskEvent)]

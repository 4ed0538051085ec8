"""The hooks from which the plugin attaches to vLLM's input processor, engine and workers.

vLLM loads plugins before it knows its configuration, in every process. So each hook looks at the
configuration when it is called, and does nothing unless the plugin is switched on.
"""

import functools
from typing import Any

import torch
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.worker_base import WorkerBase

from vllm_aici.backends.vllm.setup import config_of, tokenizer_spec
from vllm_aici.config import Config
from vllm_aici.wrapping import wrap


def install() -> None:
    wrap(InputProcessor, "__init__", _init_input_processor)
    # An engine process loads plugins inside `EngineCore.__init__`, too late to wrap that. This
    # is the last thing it calls before it picks a scheduler.
    wrap(EngineCore, "_initialize_kv_caches", _initialize_kv_caches)
    WorkerBase.aici_hold_memory = _hold_memory
    WorkerBase.aici_install_sampler_hook = _install_sampler_hook


def _init_input_processor(
    init: Any, self: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    if config := config_of(vllm_config):
        from vllm_aici.backends.vllm.api_server.chat_format import add_chat_format
        from vllm_aici.backends.vllm.api_server.frontend import Frontend
        from vllm_aici.backends.vllm.reasoning import reasoning_markers

        has_markers = reasoning_markers(vllm_config) is not None

        # The last call that sees a request before it goes to the engine.
        def assign_request_id(request: Any) -> None:
            InputProcessor.assign_request_id(request)
            add_chat_format(vllm_config, has_markers, request)

        self.assign_request_id = assign_request_id
        self.aici = Frontend(config, vllm_config, self.process_inputs)
        self.process_inputs = self.aici.process_inputs
    else:
        from vllm_aici.backends.vllm.api_server.switched_off import refuse_controllers

        refuse_controllers(self)
    init(self, vllm_config, *args, **kwargs)


def _initialize_kv_caches(initialize: Any, core: Any, vllm_config: Any) -> Any:
    if (config := config_of(vllm_config)) is None:
        return initialize(core, vllm_config)
    # vLLM gives the KV cache all the memory that it finds free after trial runs, and those run no
    # logit program. So each worker holds that much meanwhile.
    is_measured = not vllm_config.cache_config.kv_cache_memory_bytes
    core.collective_rpc("aici_hold_memory", args=(config.logits_memory_bytes * is_measured,))
    kv_cache_config = initialize(core, vllm_config)
    core.collective_rpc("aici_hold_memory", args=(0,))
    # Sizing the cache may have changed the context length, so read the options again.
    _attach_to_engine(core, vllm_config, config_of(vllm_config) or config)
    return kv_cache_config


def _hold_memory(worker: Any, num_bytes: int) -> None:
    worker.aici_held = torch.ones(num_bytes, dtype=torch.uint8, device=worker.model_runner.device)


def _attach_to_engine(core: Any, vllm_config: Any, config: Config) -> None:
    from vllm_aici.backends.vllm.engine.scheduler import AiciScheduler
    from vllm_aici.core.context import Context
    from vllm_aici.sandbox.host import open_pool
    from vllm_aici.vocabulary import Vocabulary

    def wake() -> None:
        # An engine in the caller's own process has no queue, and never sleeps.
        if hasattr(core, "input_queue"):
            core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def send(client_index: int, outputs: EngineCoreOutputs) -> None:
        core._attach_weight_version({client_index: outputs})
        core.output_queue.put_nowait((client_index, outputs))

    def make_scheduler(**kwargs: Any) -> AiciScheduler:
        scheduling.scheduler_cls = configured  # the configuration may yet be pickled
        spec = tokenizer_spec(vllm_config)
        context = Context(config, Vocabulary(spec), vllm_config.model_config.max_model_len)
        pool = functools.partial(open_pool, spec, config)
        sender = send if hasattr(core, "output_queue") else None
        drafts = core.model_executor.take_draft_token_ids
        scheduler = scheduler_cls(context, pool, wake, sender, drafts, **kwargs)
        if hasattr(core, "current_wave"):
            scheduler.before_schedule = functools.partial(_start_wave, core)
        return scheduler

    def sandbox_info() -> dict[str, list[str]]:
        pool = core.scheduler.aici.supervisor.pool
        return {"layers": list(pool.layers), "modules": list(pool.modules)}

    core.collective_rpc("aici_install_sampler_hook")
    scheduling = vllm_config.scheduler_config
    scheduler_cls = AiciScheduler.on_top_of(scheduling.get_scheduler_cls())
    configured, scheduling.scheduler_cls = scheduling.scheduler_cls, make_scheduler
    if hasattr(core, "output_queue"):
        core.step_with_batch_queue = functools.partial(
            _step_without_nap, core, core.step_with_batch_queue
        )
    # Utilities, which any API process may call.
    core.aici_answer = lambda run_id, ask_id, json: core.scheduler.aici.host.answer(
        run_id, ask_id, json
    )
    core.aici_sandbox_info = sandbox_info


def _step_without_nap(core: Any, step: Any) -> Any:
    """vLLM sleeps a millisecond after a step that started no pass. After one in which we only
    waited for tokens, the device stands idle, and the next pass is due at once."""
    only_waits = core.scheduler.aici.should_wait
    outputs, executed = step()
    if executed or not only_waits or not core.scheduler.has_requests():
        return outputs, executed
    for output in (outputs or {}).items():
        core.output_queue.put_nowait(output)
    return step()


def _start_wave(core: Any) -> None:
    """Data-parallel ranks that share experts step together, and vLLM wakes them only for a new
    request. A run that wakes from `ask` is none, and its rank would wait for the others forever."""
    scheduler = core.scheduler
    is_asleep = core.has_coordinator and not core.engines_running
    if (
        is_asleep
        and scheduler.pause_state == PauseState.UNPAUSED
        and scheduler.has_unfinished_requests()
    ):
        core.engines_running = True
        core.output_queue.put_nowait((-1, EngineCoreOutputs(start_wave=core.current_wave)))


def _install_sampler_hook(worker: Any) -> None:
    from vllm_aici.backends.vllm.worker.placeholders import PlaceholderHook
    from vllm_aici.backends.vllm.worker.sampler_hook import SamplerHook
    from vllm_aici.backends.vllm.worker.scored_rows import narrow_to_scored_rows
    from vllm_aici.backends.vllm.worker.warmup import warm_up

    # Only the last stage of a pipeline has logits, and a sampler.
    if (runner := worker.model_runner).is_last_pp_rank:
        xp = SamplerHook(runner).processor.xp
        PlaceholderHook(runner, xp.load)
        narrow_to_scored_rows(runner.prompt_logprobs_worker, xp.load)
        warm_up(runner, xp)

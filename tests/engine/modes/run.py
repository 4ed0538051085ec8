"""The engine's modes. Each has a process of its own: `python -m tests.engine.modes.run NAME...`."""

import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.engine.serving import ENVIRONMENT, MODEL, SHARED_CORES

ASYNC = {"CPU_ASYNC_SCHEDULING": "1"}
GPU_RUNNER = {"TRITON_INTERPRET": "1"}
# Room for 13 blocks of 32 tokens, far less than the runs of one batch need together.
TIGHT = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 32, "max_num_seqs": 6}
# vLLM then looks at the free memory, as it does unless it is told the size of the cache.
MEASURED = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
PRELOADED = [
    "tests.engine.modes.mode_checks",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.llama",
    "vllm.v1.worker.cpu_worker",
]


@dataclass
class Mode:
    model: str = "llama"  # a tiny one, or "real"
    env: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    checks: tuple = ("random_edits",)
    prompt: int = 5  # tokens before the random edits, at least
    runs: int = 8
    edits: int = 24
    tolerance: float = 2e-3  # in log probability
    drafter: str = ""  # a method of speculation, for which a tiny drafter is built


SMALL = {"runs": 4, "edits": 12}
BFLOAT16 = {"dtype": "bfloat16"}  # the only type of vLLM's CPU kernel for Gated DeltaNet
DRAFTING = {
    "env": {**GPU_RUNNER, **ASYNC},
    "checks": ("beside_a_drafter", "random_edits"),
    "runs": 2,
    "edits": 10,
}
DRAFTS = "drafts_change_no_token"
COMMON = ("random_edits", "numbers", "structured_neighbours")
LOGITS = ("samplers", "state_follows_edits", "guidance", "beam_search")
MODES = {
    "real-sync": Mode("real", checks=("random_edits", "numbers"), **SMALL),
    "real-async": Mode("real", ASYNC, **SMALL),
    "sync": Mode(
        checks=(
            *(*COMMON, "seeds", "vocabulary_edges", "salts", "offline_errors"),
            *("unresolved_names", *LOGITS, "readouts", "changes_of_sampling", "one_pass_a_token"),
            *("small_numbers", "greedy_truncation"),
            *("other_plugins", "scored_rows", "logprobs_of_neighbours", DRAFTS),
        )
    ),
    "async": Mode(
        env=ASYNC,
        checks=(
            *("nothing_compiles", *LOGITS, "bad_rows"),
            *(*COMMON, "seeds", "vocabulary_edges", "penalties", "tokens_in_flight"),
            *("changes_of_sampling", "budget", "weighted_particles", "foreseen_text"),
            *("edit_costs", DRAFTS, "drafts_keep_the_distribution"),
        ),
    ),
    "tight": Mode(
        engine={**TIGHT, **MEASURED}, checks=("warm_up", "random_edits", "preemption", "numbers")
    ),
    "tight-async-priority": Mode(
        env=ASYNC,
        engine={**TIGHT, "scheduling_policy": "priority"},
        checks=(
            "random_edits",
            "preemption",
            "seeds",
            "state_follows_edits",
            "guidance",
            "beam_search",
            DRAFTS,
        ),
    ),
    "no-prefix-cache": Mode(env=ASYNC, engine={"enable_prefix_caching": False}, checks=COMMON),
    "sliding-window": Mode(
        "sliding",
        ASYNC,
        checks=(
            *("random_edits", "numbers", "narrow_logits"),
            *("far_backtrack", "forced_logprobs", DRAFTS),
        ),
    ),
    "llama4": Mode("llama4", ASYNC, checks=("random_edits", "far_backtrack", "foreseen_text")),
    "gpt-oss": Mode("gpt-oss", ASYNC, checks=("random_edits", "far_backtrack"), **SMALL),
    "gpu-runner-gemma": Mode(
        "gemma",
        {**GPU_RUNNER, **ASYNC},
        {"max_num_seqs": 8},
        ("random_edits", "far_backtrack", "beam_search", "foreseen_text", DRAFTS),
        runs=2,
        edits=10,
    ),
    "pipeline-parallel": Mode(
        env={**SHARED_CORES, **ASYNC},
        engine={"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"},
        checks=("random_edits", "numbers"),
        **SMALL,
    ),
    # vLLM's CPU kernel for Mamba cannot save states for prefix caching. Gated DeltaNet's can.
    "hybrid": Mode(
        "mamba",
        ASYNC,
        {"enable_prefix_caching": False},
        ("random_edits", "foreseen_text", "forced_text_in_place"),
        **SMALL,
    ),
    "hybrid-cached": Mode(
        "qwen3-next",
        ASYNC,
        BFLOAT16,
        ("random_edits", "foreseen_text", "forced_text_in_place", "edit_costs"),
        tolerance=0.3,
        **SMALL,
    ),
    "hybrid-match-unit": Mode(
        "qwen3-next",
        ASYNC,
        {**BFLOAT16, "prefix_match_unit": 16, "enable_mamba_shared_prefix_checkpoint": True},
        checks=("random_edits", "forced_text_in_place", "edit_costs"),
        tolerance=0.3,
    ),
    "hybrid-tight": Mode(
        "qwen3-next",
        engine={
            **BFLOAT16,
            **TIGHT,
            "prefix_match_unit": 8,
            "prefix_cache_retention_interval": None,
        },
        checks=("random_edits", "preemption"),
        tolerance=0.3,
        **SMALL,
    ),
    "hybrid-mtp": Mode(
        "qwen3-next", engine=BFLOAT16, drafter="mtp", prompt=90, tolerance=0.3, **DRAFTING
    ),
    "eagle": Mode(drafter="eagle", **DRAFTING),
    "draft-model": Mode(drafter="draft_model", **DRAFTING),
    "tensor-parallel": Mode(
        env=SHARED_CORES,
        engine={"tensor_parallel_size": 2, "distributed_executor_backend": "mp"},
        checks=("random_edits", "numbers"),
        **SMALL,
    ),
    "lora-bfloat16": Mode(
        engine={"enable_lora": True, "max_loras": 2, "dtype": "bfloat16"},
        checks=("adapters", "low_temperatures", "small_numbers"),
        tolerance=0.3,
    ),
    "float16": Mode(
        engine={"dtype": "float16"}, checks=("random_edits", "low_temperatures"), tolerance=0.05
    ),
    "gpu-runner-ngram": Mode(
        env={**GPU_RUNNER, **ASYNC},
        engine={"speculative_config": NGRAM, "max_num_seqs": 8},
        checks=(
            "warm_up",
            "random_edits",
            "numbers",
            "speculation",
            *LOGITS,
            "drafts_under_formulas",
            DRAFTS,
        ),
        runs=2,
        edits=10,
    ),
}


def run_apart(name, log=None, timeout_s=800):
    """Check a mode in a new process, and return whether it passed.

    Importing vLLM takes longer than most checks, so the process is a fork of one that has done so.
    That cannot serve a mode that needs another Triton, which is chosen on import.
    """
    os.environ.update(ENVIRONMENT)
    (switch,) = GPU_RUNNER
    can_fork = MODES[name].env.get(switch) == os.environ.get(switch)
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=check_mode, args=(name, log))
    process.start()
    process.join(timeout_s)
    process.kill()
    return process.exitcode == 0


def check_mode(name, log):
    if log:
        with open(log, "w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    mode = MODES[name]
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", **mode.env)
    from tests.engine.modes import draft_checks, logit_checks, mode_checks

    with tempfile.TemporaryDirectory() as folder:
        engine = mode_checks.Engine(mode, Path(folder), MODEL)
        try:
            for check in mode.checks:
                (vars(draft_checks) | vars(logit_checks) | vars(mode_checks))[check](engine)
                engine.assert_nothing_is_held()
                print(f"passed: {name}, {check}", flush=True)
        finally:
            engine.close()


if __name__ == "__main__":
    failed = [name for name in sys.argv[1:] if not run_apart(name)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

"""The engine's modes. Each has a process of its own: `python -m tests.engine.modes.run NAME`."""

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
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


@dataclass
class Mode:
    model: str = "llama"  # a tiny one, or "real"
    env: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    checks: tuple = ("random_edits",)
    runs: int = 8
    edits: int = 24
    tolerance: float = 2e-3  # in log probability


SMALL = {"runs": 4, "edits": 12}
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
        )
    ),
    "async": Mode(
        env=ASYNC,
        checks=(
            *("nothing_compiles", *LOGITS, "bad_rows"),
            *(*COMMON, "seeds", "vocabulary_edges", "penalties", "tokens_in_flight"),
            *("changes_of_sampling", "budget", "weighted_particles", "foreseen_text"),
        ),
    ),
    "tight": Mode(engine=TIGHT, checks=("warm_up", "random_edits", "preemption", "numbers")),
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
        ),
    ),
    "no-prefix-cache": Mode(env=ASYNC, engine={"enable_prefix_caching": False}, checks=COMMON),
    "sliding-window": Mode(
        "sliding",
        ASYNC,
        checks=("random_edits", "numbers", "narrow_logits", "far_backtrack", "forced_logprobs"),
    ),
    "llama4": Mode("llama4", ASYNC, checks=("random_edits", "far_backtrack", "foreseen_text")),
    "gpt-oss": Mode("gpt-oss", ASYNC, checks=("random_edits", "far_backtrack"), **SMALL),
    "gpu-runner-gemma": Mode(
        "gemma",
        {**GPU_RUNNER, **ASYNC},
        {"max_num_seqs": 8},
        ("random_edits", "far_backtrack", "beam_search", "foreseen_text"),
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
        {"dtype": "bfloat16"},  # the only type of vLLM's kernel
        ("random_edits", "foreseen_text", "forced_text_in_place"),
        tolerance=0.3,
        **SMALL,
    ),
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
        ),
        runs=2,
        edits=10,
    ),
}


def main(name):
    mode = MODES[name]
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", **mode.env)
    from tests.engine.modes import logit_checks, mode_checks

    with tempfile.TemporaryDirectory() as folder:
        engine = mode_checks.Engine(mode, Path(folder), MODEL)
        try:
            for check in mode.checks:
                (vars(logit_checks) | vars(mode_checks))[check](engine)
                engine.assert_nothing_is_held()
                print(f"passed: {check}", flush=True)
        finally:
            engine.close()


if __name__ == "__main__":
    main(sys.argv[1])

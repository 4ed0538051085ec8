"""Workloads for logit programs and the samplers that are made of them."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aici_bench.backend import Backend, Job, new_salt
from aici_bench.measure import Trials, at_most
from aici_bench.simulation.simulated import Simulated
from aici_bench.workloads.latency import PROMPT
from aici_bench.workloads.overhead import ENDLESS, PLAIN, written

ROWS, CONTEXT = 256, 2048
BEAMS, BEAM_TOKENS = 8, 32


def steps(backend: Simulated, trials: Trials) -> None:
    jobs = {name: Job(PROMPT, ENDLESS, controller=name) for name in ("dry", "top-n-sigma")}
    steady = backend.engine().steady
    arms = {name: partial(steady, [job] * 64, 64) for name, job in (jobs | {"": PLAIN}).items()}
    states = trials.interleave(arms)
    plain = states.pop("")
    baseline = "plain requests", [1000 * state.round_s for state in plain]
    for name, ours in states.items():
        times, replies = [1000 * state.round_s for state in ours], written(ours, plain)
        measure = f"Step with 64 under {name}"
        trials.add(measure, "ms", times, baseline, goal=at_most(1.1), replies=replies)


def evaluator(backend: Simulated, trials: Trials) -> None:
    """The library's own formulas, on a GPU if there is one."""
    import torch
    from vllm.utils.torch_utils import async_tensor_h2d

    from aici_bench.workloads import by_hand
    from vllm_aici.logits.arrays import TorchArrays
    from vllm_aici.logits.batch import Batch
    from vllm_aici.logits.evaluator import Inputs

    device = "cuda" if torch.cuda.is_available() else "cpu"
    xp = TorchArrays(device, partial(async_tensor_h2d, device=device))
    torch.manual_seed(0)
    logits = 3 * torch.randn(ROWS, by_hand.VOCAB_SIZE, device=device)
    logits[:, :1000] = -torch.inf  # special tokens
    context = torch.randint(2003, 2007, (ROWS, CONTEXT), device=device)  # 2002 holds a newline

    def milliseconds(rule: Callable[[Any], Any]) -> float:
        rows = logits.clone()
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.set_sync_debug_mode("error")  # neither may wait for the GPU
        start = time.perf_counter()
        rule(rows)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start)

    def evaluate(batch: Batch, rows: Any) -> Any:
        result = batch.transform(rows, Inputs(context=context, length=context[:, :1]))
        batch.finish(context[:, :1])
        return result

    for name, rule in by_hand.rules(context).items():
        arg = '{"probability": 1}' if name == "xtc" else ""
        sampling = backend.engine().sampling_of(Job(PROMPT, ENDLESS, None, name, arg))
        ours = partial(evaluate, Batch(xp, [sampling] * ROWS, range(ROWS), by_hand.VOCAB_SIZE))
        # This warms both up too. Rounding may move a token across a threshold.
        differ = ~torch.isclose(ours(logits.clone()), rule(logits.clone()), rtol=1e-4, atol=1e-4)
        if differ.sum() > ROWS:
            trials.fail(f"{name} on {ROWS} rows", "the two give different logits")
            continue
        arms = {"formula": partial(milliseconds, ours), "by hand": partial(milliseconds, rule)}
        times = trials.interleave(arms)
        measure = f"{name} on {ROWS} rows of 128k, on the {'GPU' if device == 'cuda' else 'CPU'}"
        baseline = "batched torch by hand", times["by hand"]
        trials.add(measure, "ms", times["formula"], baseline, goal=at_most(1.2))


def beams(backend: Backend, trials: Trials) -> None:
    if isinstance(backend, Simulated):
        trials.skip("Beam search and guidance", "they need a model's own probabilities")
        return

    def run(**how: Any) -> Any:
        return backend.run([Job(PROMPT, BEAM_TOKENS, new_salt(), **how)])

    ours = partial(run, controller="beam-search", controller_arg=json.dumps({"width": BEAMS}))
    batches = trials.interleave({"beam-search": ours, "vLLM": partial(run, beam_width=BEAMS)})
    times = {name: [1000 * batch.seconds for batch in runs] for name, runs in batches.items()}
    measure, baseline = f"Beam search of width {BEAMS}", ("vLLM's own", times["vLLM"])
    mine, theirs = (
        [b.replies[0].text.removeprefix(PROMPT) for b in each] for each in batches.values()
    )
    trials.add(
        measure, "ms", times["beam-search"], baseline, goal=at_most(0.4), replies=(mine, theirs)
    )

    # The prompt once, and then one position for each beam in each step.
    prompt = run(controller="top-n-sigma").replies[0].usage
    used = [batch.replies[0].usage for batch in batches["beam-search"]]
    once = [prompt.computed_tokens - prompt.steps + 1 + BEAMS * (u.steps - 1) for u in used]
    again = [usage.computed_tokens - needed for usage, needed in zip(used, once, strict=True)]
    trials.add("Beam search, positions computed twice", "positions", again, goal=at_most(0))

    usage = run(controller="cfg", controller_arg='{"negative_prompt": "No."}').replies[0].usage
    passes = [usage.steps / usage.sampled_tokens]
    trials.add("Guidance, forward passes for a token", "passes", passes, goal=at_most(1))

"""The `aici verify` command: does this deployment give the right tokens, and how fast?

A controller edits its sequence at random and lists what it sampled. Each sample is then asked of
the same server as a plain request that shares no cache with it. Then the differential asks
whether controllers that never intervene leave replies alone.
"""

import argparse
import json
import shutil
import subprocess
import sys
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.resources import files
from typing import Any, NamedTuple

from aici_bench import cli, differential, machine
from aici_bench.backend import BenchError, Job
from aici_bench.formats import printable
from aici_bench.live import Live
from pyaici.endpoint import DEFAULT_URL, default_url

EDITS = 24
_SIZE = """import pyaici.server as aici
async def main():
    aici.set_result(aici.all_tokens().num_set())
aici.start(main())"""


class Sample(NamedTuple):
    context: list[int]
    allowed: list[int] | None  # `None` for any text
    token: int
    logprob: float | None


class Comparison(NamedTuple):
    sample: Sample
    same_token: bool
    error: float  # in log probability: ours against the fresh one, or against the fresh best


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the server (default: AICI_API_BASE, or {DEFAULT_URL})")
    parser.add_argument("--runs", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument(
        "--requests",
        type=int,
        metavar="N",
        help="how many to compare with and without a controller (default: all, over 200)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.3,
        metavar="NATS",
        help="what rounding may change in a log probability (default: 0.3, for 16-bit weights)",
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="S", help="for each request (default: 120)"
    )
    parser.add_argument("--no-bench", action="store_true", help="leave out the benchmark")


def main(args: argparse.Namespace) -> int:
    if args.runs < 1 or not args.tolerance >= 0 or not 0 < args.timeout <= 1e6:
        raise ValueError("--runs and --timeout must be positive, and --tolerance not negative")
    if (args.requests or 0) < 0:
        raise ValueError("--requests must not be negative")
    url = args.url or default_url()
    try:
        with closing(Live(url, args.timeout)) as live:
            facts = machine.describe() | _gpus() | live.describe()
            samples = _edit_at_random(live, args.runs)
            print(f"Asking for {len(samples)} tokens afresh", file=sys.stderr)
            with ThreadPoolExecutor(16) as threads:
                found = list(threads.map(lambda s: compare(live, facts["model"], s), samples))
            cases = differential.cases()[: args.requests]
            print(f"Sending {len(cases)} requests with a controller and without", file=sys.stderr)
            findings = differential.run(live, cases, args.tolerance)
    except BenchError as error:
        raise ValueError(str(error)) from None

    wrong = [comparison for comparison in found if not comparison.error <= args.tolerance]
    print("## Random edits against fresh requests\n\n```text")
    for name, value in facts.items():
        print(f"{name}: {printable(value)}")
    print(f"same token: {sum(comparison.same_token for comparison in found)} of {len(found)}")
    print(f"largest error: {max(c.error for c in found):.2g} nats (tolerance {args.tolerance:g})")
    print(f"verdict: {f'FAILED at {len(wrong)} tokens' if wrong else 'passed'}")
    for sample, _, nats in sorted(wrong, key=lambda c: len(c.sample.context))[:3]:
        print(f"off by {nats:.2g}: {json.dumps(sample._asdict())}")
    print("```", flush=True)
    failed = bool(wrong) | (bool(findings) and not _report(findings))
    if args.no_bench:
        return int(failed)
    print("\n## Benchmark\n", flush=True)
    cli.add_arguments(parser := argparse.ArgumentParser())
    return cli.main(parser.parse_args([f"--url={url}", f"--timeout={args.timeout}"])) or failed


def _report(findings: list[differential.Finding]) -> bool:
    """Return whether the differential passed."""
    counts = Counter(finding.verdict for finding in findings)
    print("\n## Idle controllers against stock\n\n```text")
    for verdict, count in counts.most_common():
        print(f"{verdict}: {count} of {len(findings)}")
    faults = counts["different"]
    compared = counts["stock refuses it"] < len(findings)
    outcome = f"FAILED at {faults} requests" if faults else "passed"
    print(f"verdict: {outcome if compared else 'FAILED, since the server refused every request'}")
    for verdict in counts.keys() - {"same", "near tie"}:
        for case, _, detail in [each for each in findings if each.verdict == verdict][:3]:
            print(printable(f"{verdict}: {case.name}, {case.question!r}: {detail}")[:600])
    print("```", flush=True)
    return compared and not faults


def compare(live: Live, model: str, sample: Sample) -> Comparison:
    def fresh(allowed: list[int] | None) -> tuple[int, float, str]:
        body = {
            "model": model,
            "prompt": sample.context,
            "allowed_token_ids": allowed,
            "cache_salt": uuid.uuid4().hex,
            "max_tokens": 1,
            "temperature": 0,
            "repetition_penalty": 1,
            "logprobs": 0,
            "return_token_ids": True,
        }
        (choice,) = live.post("completions", body)["choices"]
        return choice["token_ids"][0], choice["logprobs"]["token_logprobs"][0], choice["text"]

    best, top, text = fresh(sample.allowed)
    expected = top if best == sample.token else fresh([sample.token])[1]
    # Free generation masks special tokens, which have no text.
    shortfall = top - expected if text or sample.allowed else 0.0
    drift = 0.0 if sample.logprob is None else abs(sample.logprob - expected)
    return Comparison(sample, best == sample.token, max(shortfall, drift))


def _edit_at_random(live: Live, runs: int) -> list[Sample]:
    def job(source: str, arg: Any = None) -> Job:
        prompt = "Some words, enough to fill a block of the cache and begin another. " * 2
        return Job(prompt, 300, None, "pyctrl", source, json.dumps(arg))

    size = live.run([job(_SIZE)]).replies[0].result
    # Tokenizers keep their special tokens at one end or the other.
    shared = {"ids": [size // 8, size // 2], "edits": EDITS, "fork": 2}
    source = files("aici_bench").joinpath("random_edits.py").read_text(encoding="utf-8")
    # Runs that track log probabilities take another path through the sampler; half of them do.
    jobs = [job(source, shared | {"seed": seed, "track": seed % 2 == 0}) for seed in range(runs)]
    results = [reply.result for reply in live.run(jobs).replies]
    if None in results:
        raise BenchError("a run of random edits was cut short")
    return [Sample(*sample) for forks in results for fork in forks for sample in fork]


def _gpus() -> dict[str, str]:
    if not shutil.which("nvidia-smi"):
        return {}
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.splitlines()
    return {"GPUs here": "; ".join(lines)}

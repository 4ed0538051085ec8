"""The `aici bench` command."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from aici_bench import machine, schema_cost, schemas
from aici_bench.backend import Backend, BenchError
from aici_bench.formats import FORMATS, Report, printable
from aici_bench.live import Live
from aici_bench.measure import Row, Trials
from aici_bench.simulation.simulated import Simulated
from aici_bench.workloads import (
    agents,
    constrained,
    extraction,
    latency,
    llama,
    long_replies,
    offline,
    overhead,
    prediction,
    samplers,
    stacks,
)
from pyaici.endpoint import DEFAULT_URL, default_url


class Workload(NamedTuple):
    title: str
    run: Callable[[Any, Trials], None]
    why_not_live: str = ""


_HIDDEN = "it needs steps of a known length"
# In the order that they run: the first needs an engine that has run no controller.
WORKLOADS = {
    "first": Workload("First controlled request", latency.first_run),
    "plain": Workload("Plugin on against off", overhead.plain, "it needs a second server"),
    "masks": Workload("A new mask every step", overhead.masks, _HIDDEN),
    "regex": Workload("Regex", constrained.regex),
    "burst": Workload("A burst of runs", constrained.burst),
    "json": Workload("Extraction to JSON", extraction.speed),
    "fields": Workload("Right fields", extraction.accuracy),
    "prediction": Workload("A file written again", prediction.rewrite),
    "unseen": Workload("New schemas", extraction.new_schemas),
    "sustained": Workload("Sustained JSON beside streams", extraction.sustained),
    "free": Workload("Free generation", overhead.free, _HIDDEN),
    "drafts": Workload("Speculation under a grammar", overhead.drafts, _HIDDEN),
    "stack": Workload("A stack of three", stacks.throughput),
    "agent": Workload("An idle guard", agents.idle_guard, "it needs a context of 100,000 tokens"),
    "template": Workload("Four-field template", latency.template),
    "fork": Workload("8-way fork", latency.fork),
    "backtrack": Workload("Backtrack", latency.backtrack),
    "classify": Workload("Classification", latency.classify),
    "edit": Workload("An edit at 32k tokens", overhead.long_edit, "it reads the engine's clock"),
    "start": Workload("Start of a run, and of a fork", latency.start),
    "memory": Workload("Memory", overhead.memory, "it reads the server's processes"),
    "slow": Workload("Beside a slow controller", overhead.slow_neighbour, _HIDDEN),
    "samplers": Workload("Under a sampler", samplers.steps, _HIDDEN),
    "formulas": Workload("The evaluator", samplers.evaluator, "it calls the worker's own code"),
    "beams": Workload("Beam search and guidance", samplers.beams),
    "long": Workload("Long replies", long_replies.json_with_rewinds, "it kills shared workers"),
}
GGUF_WORKLOADS = {
    "llama-decode": Workload("Plain decoding", llama.decoding),
    "llama-json": Workload("JSON Schema", llama.json_schema),
    "llama-fork": Workload("8-way fork", llama.fork),
}
OFFLINE_WORKLOADS = {"offline": Workload("A typed program's batch", offline.typed_batch)}
# These run only with their option, and no other runs with it.
_APART = {"gguf": GGUF_WORKLOADS, "offline": OFFLINE_WORKLOADS}
_Place = Backend | llama.Gguf | offline.Offline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help=f"the server (default: AICI_API_BASE, or {DEFAULT_URL})")
    where.add_argument(
        "--simulated", action="store_true", help="use vLLM's engine on a simulated GPU instead"
    )
    where.add_argument(
        "--gguf", type=Path, metavar="FILE", help="use llama.cpp on this model instead"
    )
    where.add_argument("--offline", metavar="MODEL", help="use a `vllm.LLM` of this model instead")
    parser.add_argument(
        "--only",
        type=_names,
        action="extend",
        metavar="NAME,...",
        help=f"among {', '.join(WORKLOADS)}; with --gguf, {', '.join(GGUF_WORKLOADS)}",
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="S", help="for each request (default: 120)"
    )
    parser.add_argument(
        "--unseen", metavar="FILE", help="schemas for that workload, as for --schemas"
    )
    parser.add_argument("--format", choices=FORMATS, default="markdown")
    parser.add_argument("--output", "-o", metavar="FILE", help="default: standard output")
    parser.add_argument("--label", default="", help="a note, such as the server's hardware")
    parser.add_argument("--quiet", "-q", action="store_true", help="show no progress")
    schemas.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    """A missed goal is a result. Only a workload that fails makes the status 1."""
    if args.schemas and args.mask_cost:
        print(schema_cost.report(args.schemas, args.mask_cost))
        return 0
    if args.schemas:
        print(schemas.report(args.schemas, args.system or list(schemas.SYSTEMS), args.failures))
        return 0
    if args.repeats < 1:
        raise ValueError(f"--repeats must be at least 1, not {args.repeats}")
    if not 0 < args.timeout <= 1e6:
        raise ValueError(f"--timeout must be between 0 and a million seconds, not {args.timeout}")
    unseen = [case.schema for case in schemas.read_cases(args.unseen)] if args.unseen else []
    workloads = _choose(args)
    progress = _Progress(args.quiet)
    started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    setup = machine.describe()
    with ExitStack() as stack:
        backend = stack.enter_context(closing(_open(args, progress)))
        # Opened first, so that a bad path does not cost a whole run.
        output = sys.stdout
        if args.output:
            output = stack.enter_context(open(args.output, "w", encoding="utf-8", newline=""))
        rows = []
        for index, (name, workload) in enumerate(workloads.items(), 1):
            progress.stage = f"{index}/{len(workloads)} {name}"
            rows += _run(workload, backend, Trials(name, args.repeats, progress, unseen))
        setup |= backend.describe() | {"repeats": str(args.repeats)}
        label = args.label.encode(errors="replace").decode()
        output.write(FORMATS[args.format](Report(backend.name, started, label, setup, rows)))
    failed = [row for row in rows if row.verdict == "failed"]
    for row in failed:
        print(f"aici: {row.workload} failed: {printable(row.note)}", file=sys.stderr)
    return 1 if failed else 0


def _choose(args: argparse.Namespace) -> dict[str, Workload]:
    given = next((option for option in _APART if getattr(args, option)), None)
    workloads = _APART[given] if given else WORKLOADS
    for name in args.only or ():
        if name not in workloads:
            needed = next((option for option in _APART if name in _APART[option]), None)
            how = f"with --{needed}" if needed else f"without --{given}"
            raise ValueError(f"{name} runs only {how}")
    return {name: each for name, each in workloads.items() if name in (args.only or workloads)}


def _open(args: argparse.Namespace, progress: Callable[[str], None]) -> _Place:
    if args.gguf:
        return llama.Gguf(args.gguf, args.timeout)
    if not (args.simulated or args.offline):
        try:
            return Live(args.url or default_url(), args.timeout)
        except BenchError as error:
            raise ValueError(f"{error}. Without a server, try --simulated") from None
    if importlib.util.find_spec("vllm") is None:
        option = "--offline" if args.offline else "--simulated"
        raise ValueError(f"{option} needs vLLM. Run: pip install 'vllm-aici[vllm]'")
    return offline.Offline(args.offline) if args.offline else Simulated(args.timeout, progress)


def _run(workload: Workload, backend: _Place, trials: Trials) -> list[Row]:
    if workload.why_not_live and not isinstance(backend, Simulated):
        trials.skip(workload.title, workload.why_not_live)
        return trials.rows
    try:
        workload.run(backend, trials)
    except BenchError as error:
        trials.fail(workload.title, str(error))
    return trials.rows


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [
        name for name in names if name not in WORKLOADS | GGUF_WORKLOADS | OFFLINE_WORKLOADS
    ]:
        known = ", ".join(WORKLOADS)
        raise argparse.ArgumentTypeError(f"no workload {unknown[0]!r}; there are {known}")
    return names


class _Progress:
    def __init__(self, quiet: bool) -> None:
        self.stage = ""
        self._quiet = quiet
        self._start = time.monotonic()

    def __call__(self, text: str) -> None:
        if not self._quiet:
            elapsed = time.monotonic() - self._start
            print(f"[{elapsed:4.0f} s] {self.stage}: {text}", file=sys.stderr, flush=True)

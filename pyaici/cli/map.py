"""`aici map`."""

import argparse
import hashlib
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from pyaici.cli.common.options import add_sampling, add_url
from pyaici.cli.common.terminal import harmless
from pyaici.client import Client
from pyaici.errors import AiciError
from pyaici.typed.batch import DEFAULT_CONCURRENCY, run_batch
from vllm_aici.registry.sources import decode_text

Call = Callable[[Any], tuple[Any, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        metavar="PROGRAM",
        help="FILE.py:FUNCTION for a typed program; a controller's file or folder; or a tag",
    )
    parser.add_argument("input", type=Path, metavar="INPUT.jsonl", help="an argument on each line")
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        required=True,
        metavar="OUTPUT.jsonl",
        help="gets a line for each; what it already holds is not run again",
    )
    parser.add_argument(
        "--arg",
        "-a",
        metavar="TEXT",
        help="one argument for all runs; each line is then a prompt, or a list of messages",
    )
    parser.add_argument("--concurrency", "-j", type=int, default=DEFAULT_CONCURRENCY, metavar="N")
    add_url(parser)
    add_sampling(parser, max_tokens=None)


def main(args: argparse.Namespace) -> int:
    inputs = _read(args.input)
    given = {name: getattr(args, name) for name in ("max_tokens", "temperature", "seed", "model")}
    options = {name: value for name, value in given.items() if value is not None}
    file, _, function = args.program.rpartition(":")
    with Client(args.url) as client:
        if not file.endswith(".py"):
            call, digest = _controller(client, args.program, args.arg, options)
        elif args.arg is None:
            call, digest = _typed(client, Path(file), function, options)
        else:
            raise ValueError("a typed program takes its arguments from the lines, not from --arg")
        outcomes = run_batch(call, inputs, digest, args.concurrency, args.output, progress=None)
    errors = [outcome for outcome in outcomes if isinstance(outcome, AiciError)]
    print(f"{len(outcomes) - len(errors)} done, {len(errors)} failed", file=sys.stderr)
    if errors:
        print(f"The first failure: {harmless(str(errors[0]))}", file=sys.stderr)
    return 1 if errors else 0


def _read(path: Path) -> list[Any]:
    inputs = []
    for number, line in enumerate(decode_text(path.read_bytes(), str(path)).split("\n"), 1):
        try:
            inputs += [msgspec.json.decode(line)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise ValueError(f"{path}, line {number}, is not one JSON value: {error}") from None
    if not inputs:
        raise ValueError(f"{path} is empty")
    return inputs


def _controller(client: Client, name: str, arg: str | None, options: Any) -> tuple[Call, str]:
    if Path(name).exists():
        controller = client.upload(Path(name)).module_id
    else:
        controller = next((tag.module_id for tag in client.tags() if tag.tag == name), name)

    def call(line: Any) -> tuple[Any, str]:
        own: Any = {} if arg is None else {"prompt" if isinstance(line, str) else "messages": line}
        result = client.run(controller, line if arg is None else arg, **options, **own)
        return result.result, next(f.text for f in result.forks if f.finish_reason != "abort")

    return call, hashlib.sha256(json.dumps([controller, arg, options]).encode()).hexdigest()[:12]


def _typed(client: Client, file: Path, name: str, options: Any) -> tuple[Call, str]:
    from pyaici.typed.program import Program  # slow to import, and controllers do without
    from pyaici.typed.shipping import ship

    sys.path.insert(0, str(file.resolve().parent))
    program = getattr(importlib.import_module(file.stem), name, None)
    if not isinstance(program, Program):
        raise ValueError(f"{file} has no @pyaici.program named {name}")
    program, shipment = program.options(client=client, **options), ship(program)
    run, parameters = program.runner(shipment), inspect.signature(program).parameters

    def call(line: Any) -> tuple[Any, str]:
        by_name = isinstance(line, dict) and line.keys() <= parameters.keys()
        return run(line if by_name else {next(iter(parameters), ""): line}), ""

    return call, program.digest(shipment)

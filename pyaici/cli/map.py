"""`aici map`."""

import argparse
import hashlib
import importlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pyaici.batches.inputs import Row, find_column, format_of, need_column, read_rows
from pyaici.batches.outputs import Output
from pyaici.batches.records import Answer, Item
from pyaici.batches.runner import Engine, concurrently, run_batch
from pyaici.cli.common.options import add_sampling, add_url
from pyaici.cli.common.rows import add_input, checked_input, module_of, prompt_of
from pyaici.cli.common.terminal import harmless
from pyaici.client import Client
from pyaici.errors import AiciError

_CUT = {
    "length": "the reply was cut at the limit on tokens; see --max-tokens",
    "aici-out-of-fuel": "the run used up its fuel",
    "deadlock": "every fork was waiting for another",
}


class _Plan(NamedTuple):
    engine: Engine
    digests: list[str]
    take: Callable[[Row], tuple[Any, list[str]]]  # a row's input, and the columns that it is from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        metavar="PROGRAM",
        help="FILE.py:FUNCTION for a typed program; a controller's file or folder; or a tag",
    )
    add_input(parser)
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        required=True,
        metavar="OUTPUT",
        help="JSON Lines, .csv or .parquet; what it already holds is not run again",
    )
    parser.add_argument(
        "--arg",
        "-a",
        metavar="TEXT",
        help="one argument for all runs; each row is then a prompt, or a list of messages",
    )
    add_url(parser)
    add_sampling(parser, max_tokens=None)


def main(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in ("max_tokens", "temperature", "seed", "model")}
    options = {name: value for name, value in given.items() if value is not None}
    file, _, function = args.program.rpartition(":")
    if args.input.resolve() == args.output.resolve():
        raise ValueError("the output would replace the input; name another file")
    with checked_input(args, args.output) as path, Client(args.url) as client:
        output = Output(args.output, format_of(args.output), like=path)
        if not file.endswith(".py"):
            plan = _controller(client, args, options)
        elif args.arg is None:
            plan = _typed(client, Path(file), function, args, options)
        else:
            raise ValueError("a typed program takes its arguments from the rows, not from --arg")

        def items() -> Iterator[Item]:
            for row in read_rows(path, args.output):
                value, taken = plan.take(row)
                columns = row.value if isinstance(row.value, dict) else None
                if columns is None:
                    yield Item(value, {"input": value}, frozenset(["input"]))
                else:
                    kept = find_column(args.id, columns) if args.id else None
                    yield Item(value, columns, frozenset(c for c in taken if c != kept))

        summary = run_batch(plan.engine, items, plan.digests, output, progress=None)
    print(harmless("\n".join(summary.lines())), file=sys.stderr)
    return 1 if summary.failures else 0


def _whole(row: Row, args: argparse.Namespace) -> tuple[Any, list[str]]:
    """A row as one value: its `--column`, a file's text, or else all of it but its id."""
    if args.column or format_of(args.input) == "folder":
        return row.value[column := need_column(args.column or "text", row)], [column]
    if not isinstance(row.value, dict):
        return row.value, []
    id_column = args.id and need_column(args.id, row)
    value = {name: cell for name, cell in row.value.items() if name != id_column}
    return value, list(value)


def _controller(client: Client, args: argparse.Namespace, options: Any) -> _Plan:
    controller, arg = module_of(client, args.program), args.arg

    def take(row: Row) -> tuple[Any, list[str]]:
        if arg is None:
            return _whole(row, args)
        column, prompt = prompt_of(row, args)
        return prompt, [column]

    def call(line: Any) -> Answer:
        if arg is not None and not isinstance(line, str | list):
            raise AiciError("its input is neither a prompt nor a list of messages")
        own: Any = {} if arg is None else {"prompt" if isinstance(line, str) else "messages": line}
        run = client.run(controller, line if arg is None else arg, **options, **own)
        if (fork := next((f for f in run.forks if f.finish_reason != "abort"), None)) is None:
            raise AiciError("the controller cancelled every fork")
        if fork.finish_reason in _CUT:
            raise AiciError(_CUT[fork.finish_reason])
        return Answer(run.result, fork.text, run.warnings, run.usage.sampled_tokens)

    # A higher limit changes no reply that was whole. Files of format 1 have it in their digests.
    unlimited = {name: value for name, value in options.items() if name != "max_tokens"}
    texts = (json.dumps([controller, arg, each]) for each in (unlimited, options))
    digests = [hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts]
    return _Plan(partial(concurrently, call, args.concurrency), digests, take)


def _typed(client: Client, file: Path, name: str, args: argparse.Namespace, options: Any) -> _Plan:
    from pyaici.typed.program import Program  # slow to import, and controllers do without
    from pyaici.typed.rows import Parameters
    from pyaici.typed.shipping import ship

    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))
    program = getattr(importlib.import_module(file.stem), name, None)
    if not isinstance(program, Program):
        raise ValueError(f"{file} has no @pyaici.program named {name}")
    program, shipment = program.options(client=client, **options), ship(program)
    source_format = format_of(args.input)
    parameters = Parameters(program, cells_are_text=source_format == "csv")
    first = args.column or ("text" if source_format == "folder" else None)

    def take(row: Row) -> tuple[Any, list[str]]:
        return parameters.by_name(row, first) or _whole(row, args)

    engine = program.engine(shipment, args.concurrency)
    return _Plan(
        lambda inputs: engine((tag, parameters.argument(value)) for tag, value in inputs),
        program.digests(shipment),
        take,
    )

"""The `aici` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pyaici.cli.common.terminal import harmless
from pyaici.errors import AiciError
from vllm_aici import __version__
from vllm_aici.errors import Refusal

# Each module has `add_arguments(parser)` and `main(args)`, and is imported only when chosen.
_COMMANDS = {
    "run": ("pyaici.cli.run", "run a controller"),
    "infer": ("pyaici.cli.infer", "complete a prompt without a controller"),
    "map": ("pyaici.cli.map", "run a controller on each row of a file"),
    "compare": ("pyaici.cli.compare", "run inputs with a controller and without, and compare"),
    "upload": ("pyaici.cli.upload", "store a controller on the server"),
    "build": ("pyaici.cli.build", "build a Rust controller with Cargo and store it"),
    "tag": ("pyaici.cli.tag", "point tags at a stored controller, as to roll back"),
    "untag": ("pyaici.cli.untag", "remove tags"),
    "delete": ("pyaici.cli.delete", "delete a stored controller that has no tags"),
    "tags": ("pyaici.cli.tags", "list the controllers that can be called by name"),
    "presets": ("pyaici.cli.presets", "list the presets in force, or check a file of them"),
    "describe": ("pyaici.cli.describe", "show a controller's help and its argument's fields"),
    "detect": ("pyaici.cli.detect", "test a text for a watermark, with no server"),
    "jsinit": ("pyaici.cli.jsinit", "start a JavaScript controller in this folder"),
    "serve": ("pyaici.cli.serve", "serve a GGUF model with llama.cpp"),
    "doctor": ("pyaici.cli.doctor", "check vLLM, the sandbox and the server"),
    "verify": ("aici_bench.verify", "check a deployment's tokens and speed, for a bug report"),
    "bench": ("aici_bench.cli", "measure what controllers cost"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows is not UTF-8
    command = _parser().parse_known_args(argv)[0].subcommand
    args = _parser(command).parse_args(argv)
    try:
        status = import_module(_COMMANDS[command][0]).main(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Or Python would complain as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AiciError, Refusal, OSError, ValueError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"aici: {harmless(message)}", file=sys.stderr)
        return 1


def _parser(chosen: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aici",
        description="Run and publish controllers on a vLLM server.",
        epilog="The environment may set AICI_API_BASE, AICI_API_KEY, AICI_ADMIN_KEY and NO_COLOR.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"aici {__version__}")
    parser.add_argument(
        "--log-level",
        "-l",
        type=int,
        metavar="N",
        help="what a run shows as it goes: 0 nothing, 1 the first fork's text, 2 its logs, "
        "3 all logs, 4 the request too, 5 the events too",
    )
    # For AICI's scripts. It chose among the models behind a proxy; a server has only the one.
    parser.add_argument("--all-prefixes", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, add_help=name == chosen
        )
        if name == chosen:
            import_module(module).add_arguments(command)
    return parser

"""`aici run`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import msgspec

from pyaici.cli.build import build
from pyaici.cli.common.display import Display
from pyaici.cli.common.options import add_generation
from pyaici.cli.common.remote import run_remotely
from pyaici.client import Client
from vllm_aici.config import Config
from vllm_aici.protocol import Program
from vllm_aici.registry import Registry
from vllm_aici.registry.sources import LANGUAGES, decode_text, read_path, read_program
from vllm_aici.wire import RunResult

_INTERPRETERS = {"python": "pyctrl", "javascript": "jsctrl", "declctrl": "declctrl"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a .py, .js, .json, .wasm or .zip file, a folder, or - for Python on standard input; "
        "with --ctrl, --upload or --build, the file that holds controller_arg",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--ctrl", "-c", metavar="NAME", help="run a tag or a module id")
    source.add_argument("--upload", "-u", metavar="MODULE", help="upload a module and run it")
    source.add_argument("--build", "-b", metavar="FOLDER", help="build with Cargo, upload and run")
    parser.add_argument("--arg", "-a", default="", metavar="TEXT", help="what get_arg() returns")
    parser.add_argument(
        "--inside",
        action="append",
        default=[],
        metavar="NAME[=ARG]",
        help="run inside this controller; repeat it for a stack, outermost first",
    )
    parser.add_argument("--prompt", "-p", default="", metavar="TEXT")
    add_generation(parser, max_tokens=None)
    local = parser.add_argument_group("without a server")
    local.add_argument(
        "--local", action="store_true", help="run here, on --model FILE.gguf or a scripted model"
    )
    local.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face name, or a path")
    local.add_argument("--script", metavar="TEXT", help="what the scripted model wants to say")


def main(args: argparse.Namespace) -> int:
    if not args.local and (args.tokenizer or args.script):
        raise ValueError("--tokenizer and --script need --local")
    if args.local and args.url:
        raise ValueError("--url needs a server, so it cannot go with --local")
    controller, arg, program_arg = _choose(args)
    display = Display(3 if args.log_level is None else args.log_level, args.json)
    if args.local:
        return _run_locally(args, display, controller, arg, program_arg)
    if isinstance(controller, Path):
        with Client(args.url) as client:
            controller = client.upload(controller).module_id
    prompt, text = args.prompt or None, program_arg or None
    if args.inside:
        stack = [*_outer_entries(args), {"name": controller, "arg": arg, "input": text}]
        return run_remotely(args, display, stack, "", prompt=prompt)
    return run_remotely(args, display, controller, arg, input=text, prompt=prompt)


def _outer_entries(args: argparse.Namespace) -> list[dict[str, Any]]:
    parts = (entry.partition("=") for entry in args.inside)
    return [{"name": name, "arg": arg} for name, _, arg in parts]


def _choose(args: argparse.Namespace) -> tuple[str | Path, str, str]:
    """A controller's name or a module to upload, `controller_arg`, and `controller_input`."""
    if args.ctrl or args.upload or args.build:
        arg, program_arg = (_read(args.file), args.arg) if args.file else (args.arg, "")
        controller = args.ctrl or (Path(args.upload) if args.upload else build(args.build))
        return controller, arg, program_arg
    if not args.file:
        raise ValueError("name a FILE to run, or a controller with --ctrl")
    path = Path(args.file)
    if path.is_dir() or path.suffix.lower() in (".wasm", ".zip"):
        return path, args.arg, ""
    language = "python" if args.file == "-" else LANGUAGES.get(path.suffix.lower())
    if language is None:
        raise ValueError(
            f"{path} is not a folder or a .py, .js, .json, .wasm or .zip file; "
            "to run a controller by name, use --ctrl"
        )
    return _INTERPRETERS[language], _read(args.file), args.arg


def _read(file: str) -> str:
    if file == "-":
        return decode_text(sys.stdin.buffer.read(), "standard input")
    return decode_text(Path(file).read_bytes(), file)


def _run_locally(
    args: argparse.Namespace, display: Display, controller: str | Path, arg: str, program_arg: str
) -> int:
    from pyaici import testing  # slow to import, and the other commands do without

    program: Program | None
    if isinstance(controller, Path):
        if program_arg:
            raise ValueError("a module takes its argument from FILE or from --arg, not both")
        program = read_program(read_path(controller), controller.name)
    else:
        program, arg = Registry(Config()).resolve(controller, arg, program_arg)
        if program is None:
            raise ValueError("--local needs a controller")
        if not args.ctrl and args.file != "-":
            program = msgspec.structs.replace(program, filename=Path(args.file).name)
    result = testing.run(
        [*_outer_entries(args), {"name": program, "arg": arg}],
        prompt=args.prompt,
        tokenizer=args.tokenizer,
        script=args.script,
        model=args.model,
        max_tokens=args.max_tokens,
        temperature=args.temperature or 0.0,
        seed=args.seed,
        answer=display.ask,
    )
    for delta in result.trace:
        display.event(delta)
    fields = {name: getattr(result, name) for name in RunResult.__struct_fields__}
    return display.finish(RunResult(**fields))

"""`aici infer`."""

import argparse

from pyaici.cli.common.display import Display
from pyaici.cli.common.options import add_generation
from pyaici.cli.common.remote import run_remotely


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT")
    add_generation(parser, max_tokens=100)


def main(args: argparse.Namespace) -> int:
    display = Display(1 if args.log_level is None else args.log_level, args.json)
    return run_remotely(args, display, "none", args.prompt, ignore_eos=False)

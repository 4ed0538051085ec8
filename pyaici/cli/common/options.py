"""Options that several commands share."""

import argparse

from pyaici.endpoint import DEFAULT_URL


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the server (default: AICI_API_BASE, or {DEFAULT_URL})")


def add_server(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--json", action="store_true", help="print only the result, as JSON")


def add_sampling(parser: argparse.ArgumentParser, max_tokens: int | None) -> None:
    parser.add_argument("--max-tokens", "-t", type=int, default=max_tokens, metavar="N")
    parser.add_argument("--temperature", type=float, metavar="T", help="0, the default, is greedy")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a LoRA adapter or preset that the server has; with --local, a GGUF file",
    )


def add_generation(parser: argparse.ArgumentParser, max_tokens: int | None) -> None:
    add_server(parser)
    add_sampling(parser, max_tokens)
    # AICI takes it only before the command, and most people type it after.
    parser.add_argument(
        "--log-level", "-l", type=int, default=argparse.SUPPRESS, metavar="N", help="see aici -h"
    )


def add_tagging(parser: argparse.ArgumentParser) -> None:
    add_server(parser)
    parser.add_argument("--tag", "-T", action="append", default=[], help="may be repeated")
    parser.add_argument(
        "--release", metavar="NAME", help="tag as NAME, NAME-latest and NAME-YYYY-MM-DD-HH-MM"
    )

"""`aici tag`."""

import argparse

from pyaici.cli.common.options import add_server
from pyaici.cli.tags import show_tags
from pyaici.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", metavar="MODULE", help="a tag, an id, or an id's unique prefix")
    parser.add_argument("tags", nargs="*", metavar="TAG")
    parser.add_argument("--release", metavar="NAME", help="move NAME and NAME-latest together")
    add_server(parser)


def main(args: argparse.Namespace) -> int:
    names = args.tags + ([args.release, f"{args.release}-latest"] if args.release else [])
    if not names:
        raise ValueError("name a TAG to set, or use --release")
    with Client(args.url) as client:
        show_tags(client.tag(args.module, *names), args.json)
    return 0

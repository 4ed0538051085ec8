"""`aici untag`."""

import argparse

from pyaici.cli.common.options import add_server
from pyaici.cli.tags import show_tags
from pyaici.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tags", nargs="+", metavar="TAG")
    add_server(parser)


def main(args: argparse.Namespace) -> int:
    removed = []
    try:
        with Client(args.url) as client:
            for name in args.tags:
                removed.append(client.untag(name))
    finally:
        if removed:  # also those before one that was refused
            show_tags(removed, args.json)
    return 0

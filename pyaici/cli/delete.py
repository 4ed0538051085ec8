"""`aici delete`."""

import argparse
import json

from pyaici.cli.common.options import add_server
from pyaici.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", metavar="MODULE", help="an id, or an id's unique prefix")
    add_server(parser)


def main(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        is_gone = client.delete(args.module)
    if args.json:
        print(json.dumps({"deleted": is_gone}))
    else:
        print("Deleted." if is_gone else "It is no longer yours. Another key stored it too.")
    return 0

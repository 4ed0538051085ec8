"""`aici upload`."""

import argparse
import json
from pathlib import Path

import msgspec

from pyaici.cli.common.options import add_tagging
from pyaici.cli.common.terminal import harmless
from pyaici.cli.tags import print_tags
from pyaici.client import Client
from vllm_aici.registry.names import check_tag, release_tags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "module",
        type=Path,
        metavar="MODULE",
        help="a .py, .js, .json, .wasm or .zip file, or a folder with main.py or main.js",
    )
    parser.add_argument(
        "--stackable",
        action="store_true",
        help="let others put their own code in a stack with it, where they can read it",
    )
    add_tagging(parser)


def main(args: argparse.Namespace) -> int:
    return publish(args.module, args, args.stackable)


def publish(module: Path, args: argparse.Namespace, stackable: bool = False) -> int:
    names = args.tag + (release_tags(args.release) if args.release else [])
    for name in names:
        check_tag(name)  # so that a slip stores nothing
    with Client(args.url) as client:
        upload = client.upload(module, stackable=stackable)
        if args.release:
            taken = {tag.tag for tag in client.tags() if tag.module_id != upload.module_id}
            names = args.tag + release_tags(args.release, taken.__contains__)
        tags = client.tag(upload.module_id, *names) if names else []
    if args.json:
        print(json.dumps(msgspec.to_builtins(upload) | {"tags": msgspec.to_builtins(tags)}))
    else:
        print(harmless(upload.module_id))
        print_tags(tags)
    return 0

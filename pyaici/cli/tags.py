"""`aici tags`."""

import argparse
import json
import time

import msgspec

from pyaici.cli.common.options import add_server
from pyaici.cli.common.terminal import harmless
from pyaici.client import Client
from vllm_aici.registry.store import Tag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server(parser)


def main(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        show_tags(client.tags(), args.json)
    return 0


def show_tags(tags: list[Tag], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"tags": msgspec.to_builtins(tags)}))
    else:
        print_tags(tags)


def print_tags(tags: list[Tag]) -> None:
    width = max((len(tag.tag) for tag in tags), default=0)
    for tag in tags:
        when = time.strftime("%Y-%m-%d %H:%M UTC by ", time.gmtime(tag.updated_at))
        origin = (when if tag.updated_at else "") + tag.updated_by
        print(harmless(f"{tag.tag:{width}}  {tag.module_id[:12]}  {tag.wasm_size:9} B  {origin}"))

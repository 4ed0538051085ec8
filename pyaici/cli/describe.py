"""`aici describe`."""

import argparse
import shutil
import textwrap
from pathlib import Path

import msgspec

from pyaici.cli.common.options import add_server
from pyaici.cli.common.terminal import harmless
from pyaici.client import Client
from vllm_aici.config import Config
from vllm_aici.registry import Registry
from vllm_aici.registry.description import Description, Field
from vllm_aici.registry.sources import read_path, read_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a tag or a module id; `aici tags` lists them")
    parser.add_argument(
        "--local", action="store_true", help="ask no server; NAME may then be a file or a folder"
    )
    add_server(parser)


def main(args: argparse.Namespace) -> int:
    if args.local and args.url:
        raise ValueError("--url needs a server, so it cannot go with --local")
    if args.local:
        description = _describe_locally(args.name)
    else:
        with Client(args.url) as client:
            description = client.describe(args.name)
    if args.json:
        print(msgspec.json.encode(description).decode())
    else:
        print(harmless(_text(args.name, description)))
    return 0


def _describe_locally(name: str) -> Description:
    registry, path = Registry(Config()), Path(name)
    if path.exists():
        return registry.describe_program(read_program(read_path(path), path.name))
    return registry.describe(name)


def _text(name: str, description: Description) -> str:
    parts = [f"{name}: {description.help or 'It has no description.'}"]
    if description.fields:
        parts += ["The fields of its argument:", "\n".join(map(_field, description.fields))]
    else:
        parts.append("It declares no fields for its argument.")
    return "\n\n".join(parts)


def _field(field: Field) -> str:
    default = "optional" if field.default is None else f"default {field.default}"
    heading = f"  {field.name}: {field.type}; {'required' if field.required else default}"
    width = min(shutil.get_terminal_size().columns, 100) - 6
    return "\n      ".join([heading, *textwrap.wrap(field.help, max(width, 20))])

"""`aici presets`."""

import argparse
import contextlib
import json
from typing import Any

from pyaici.cli.common.options import add_server
from pyaici.cli.common.terminal import harmless
from pyaici.client import Client
from vllm_aici.config import Config
from vllm_aici.registry import Registry
from vllm_aici.registry.presets import Presets

_CONTEXT_LENGTH = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server(parser)
    actions = parser.add_subparsers(dest="action", metavar="[check]")
    check = actions.add_parser("check", help="check a file as a server would, with no server")
    check.add_argument("file", metavar="FILE")
    check.add_argument(
        "--store", default="", help="where its tags are (default: the store of port 8000)"
    )
    check.add_argument(
        "--allow-import", default="", metavar="PACKAGES", help="the server's --aici-allow-import"
    )
    check.add_argument("--json", action="store_true", default=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    if args.action == "check":
        listed = {"presets": _check(args.file, args.store, args.allow_import), "error": ""}
    else:
        with Client(args.url) as client:
            listed = client.presets()
    print(json.dumps(listed) if args.json else harmless(_text(listed)))
    return 1 if listed["error"] else 0


def _check(file: str, store: str, allow_import: str) -> list[dict[str, Any]]:
    # These are slow to import, and listing does without them.
    from vllm_aici.api.shadow import Shadows
    from vllm_aici.sandbox.launch import has_jail
    from vllm_aici.vocabulary import Vocabulary, byte_spec

    config = Config(
        presets=file, store=store, allow_import=allow_import, unsafe_no_sandbox=not has_jail()
    )
    presets = Presets(Registry(config))
    presets.require(presets.check_arguments)
    with contextlib.closing(Shadows(Vocabulary(byte_spec()), config, _CONTEXT_LENGTH)) as shadows:
        presets.require(shadows.check)
    return presets.table.describe(with_controllers=True)


def _text(listed: dict[str, Any]) -> str:
    width = max((len(preset["name"]) for preset in listed["presets"]), default=0)
    lines = [
        f"{preset['name']:{width}}  {preset['mode']:7}  share {preset['share']:<4g}  "
        f"on_error {preset['on_error']:5}  {', '.join(preset['controllers'] or ())}"
        f"{'  (default)' * preset['default']}".rstrip()
        for preset in listed["presets"]
    ] or ["There are no presets."]
    if listed["error"]:
        lines.append(f"These are from an earlier file: {listed['error']}")
    return "\n".join(lines)

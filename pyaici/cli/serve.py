"""`aici serve`."""

import argparse
import os
from pathlib import Path

from vllm_aici.backends.llamacpp.options import LlamaOptions
from vllm_aici.config import Config
from vllm_aici.flags import add_flags, given_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.gguf")
    parser.add_argument("--host", default="127.0.0.1", help="By default 127.0.0.1.")
    parser.add_argument(
        "--port", type=int, default=8000, help="By default 8000; 0 is any free one."
    )
    parser.add_argument(
        "--api-key", action="append", help="A key that clients must show; by default AICI_API_KEY."
    )
    add_flags(parser.add_argument_group("llama.cpp"), LlamaOptions, "")
    add_flags(parser.add_argument_group("controllers"), Config, "aici_")


def main(args: argparse.Namespace) -> int:
    options = LlamaOptions.parse(given_flags(args, LlamaOptions, ""))
    config = Config.parse({"spare_sandboxes": 8, **given_flags(args, Config, "aici_")})
    keys = args.api_key or list(filter(None, [os.environ.get("AICI_API_KEY")]))
    if not all(keys):
        raise ValueError("--api-key is empty")
    if not 0 <= args.port < 1 << 16:
        raise ValueError(f"--port must be from 0 to 65535, not {args.port}")
    try:
        from vllm_aici.backends.llamacpp.server import serve
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; aici serve needs: pip install 'vllm-aici[llama]'") from None
    try:
        serve(args.model, options, config, args.host, args.port, keys)
    except RuntimeError as error:  # the sandbox cannot start
        raise ValueError(error) from None
    return 0

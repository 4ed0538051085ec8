"""Command-line flags from the fields of a struct of options."""

import argparse
from typing import Any

import msgspec

from vllm_aici.config import key_digest


def add_flags(group: Any, options: type[msgspec.Struct], prefix: str) -> None:
    for field in msgspec.structs.fields(options):
        kind, meta = field.type.__origin__, field.type.__metadata__[0]
        how: dict[str, Any] = {"type": key_digest if field.name == "admin_key" else kind}
        if kind is bool:
            how = {"action": "store_true"}
        default = f" By default {field.default:.10g}." if field.default else ""
        name = "--" + (prefix + field.name).replace("_", "-")
        group.add_argument(name, default=None, help=meta.description + default, **how)


def given_flags(
    args: argparse.Namespace, options: type[msgspec.Struct], prefix: str
) -> dict[str, Any]:
    values = {name: getattr(args, prefix + name, None) for name in options.__struct_fields__}
    return {name: value for name, value in values.items() if value is not None}

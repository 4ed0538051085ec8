"""`aici jsinit`."""

import argparse
from pathlib import Path

_TEMPLATES = Path(__file__).parents[1] / "jsinit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", "-f", action="store_true", help="overwrite files that exist")


def main(args: argparse.Namespace) -> int:
    names = sorted(path.name for path in _TEMPLATES.iterdir() if path.is_file())
    existing = [name for name in names if Path(name).exists()]
    if existing and not args.force:
        raise ValueError(f"{', '.join(existing)} would be overwritten; --force allows that")
    for name in names:
        Path(name).write_bytes((_TEMPLATES / name).read_bytes())
        print(f"wrote {name}")
    return 0

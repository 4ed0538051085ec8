"""`aici build`."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from pyaici.cli.common.options import add_tagging
from pyaici.cli.upload import publish
from vllm_aici.registry.sources import is_project

TARGET = "wasm32-wasip1"  # Rust's present name for wasm32-wasi


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER[::BIN]")
    add_tagging(parser)


def main(args: argparse.Namespace) -> int:
    return publish(build(args.folder), args)


def build(target: str) -> Path:
    """Build `FOLDER` or `FOLDER::BIN`, and return what to upload."""
    name, _, binary = target.partition("::")
    folder = Path(name)
    if not (folder / "Cargo.toml").is_file():
        if is_project(folder):
            return folder
        raise ValueError(f"{folder} has no Cargo.toml, main.py or main.js")
    if shutil.which("cargo") is None:
        raise ValueError(f"building {folder} needs Rust's cargo, which is not on the PATH")
    command = ["cargo", "build", "--release", f"--target={TARGET}"]
    command += ["--message-format=json-render-diagnostics", *([f"--bin={binary}"] * bool(binary))]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise ValueError(f"cargo could not build {folder} (it needs `rustup target add {TARGET}`)")
    messages = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]
    files = [Path(file) for message in messages for file in message.get("filenames", [])]
    modules = [file for file in files if file.suffix == ".wasm"]
    if len(modules) != 1:
        found = ", ".join(module.stem for module in modules) or "none"
        raise ValueError(f"name one binary as {folder}::BIN; cargo built {found}")
    return modules[0]

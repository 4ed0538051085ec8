"""What `aici map` and `aici compare` ask of an input file."""

import argparse
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.json import encode

from pyaici.batches.inputs import Row, find_column, need_column, read_rows
from pyaici.batches.runner import DEFAULT_CONCURRENCY
from pyaici.client import Client

_PROMPT_COLUMNS = "messages", "prompt", "text"


def add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", type=Path, metavar="INPUT", help="JSON Lines, CSV, Parquet, or a folder of texts"
    )
    parser.add_argument("--id", metavar="COLUMN", help="the column that names each row")
    parser.add_argument(
        "--column", metavar="NAME", help="the column that holds the input, if that is not clear"
    )
    parser.add_argument("--concurrency", "-j", type=int, default=DEFAULT_CONCURRENCY, metavar="N")


@contextmanager
def checked_input(args: argparse.Namespace, skip: Path | None = None) -> Iterator[Path]:
    """A path to the input that can be read many times, once all of it has been found good."""
    if args.concurrency < 1:
        raise ValueError(f"--concurrency must be at least 1, not {args.concurrency}")
    path = args.input
    with tempfile.TemporaryDirectory() as folder:
        if path.is_fifo() or path.is_char_device():
            with path.open("rb") as pipe, open(path := Path(folder, path.name), "wb") as copy:
                shutil.copyfileobj(pipe, copy)
        _check(read_rows(path, skip), args)
        yield path


def _check(rows: Iterator[Row], args: argparse.Namespace) -> None:
    row = None
    with closing(sqlite3.connect("")) as ids:  # there may be too many for memory
        ids.execute("CREATE TABLE ids (id PRIMARY KEY)")
        for row in rows:
            if args.id:
                value = row.value[need_column(args.id, row)]
                added = ids.execute("INSERT OR IGNORE INTO ids VALUES (?)", [encode(value)])
                if not added.rowcount:
                    raise ValueError(f"{row.place} has the id {value!r}, as an earlier row does")
    if row is None:
        raise ValueError(f"{args.input} is empty")


def prompt_of(row: Row, args: argparse.Namespace, *others: str | None) -> tuple[str, Any]:
    """A row's prompt or messages, after the name of their column. `others` are not that."""
    column, value = "", row.value
    if isinstance(value, dict):
        set_aside = {find_column(name, value) for name in (args.id, *others) if name}
        rest = [name for name in value if name not in set_aside]
        usual = (find_column(name, rest) for name in _PROMPT_COLUMNS)
        if args.column:
            column = need_column(args.column, row)
        elif not (column := next(filter(None, usual), rest[0] if len(rest) == 1 else "")):
            found = ", ".join(map(repr, value))[:400]
            raise ValueError(
                f"{row.place} has the columns {found}; name the prompt's with --column"
            )
        value = value[column]
        if isinstance(value, str) and find_column("messages", [column]):  # a cell of CSV
            try:
                value = msgspec.json.decode(value, type=list)
            except msgspec.DecodeError as error:
                raise ValueError(f"{row.place} has no list of messages: {error}") from None
    return column, value


def module_of(client: Client, name: str) -> str:
    """The id of a controller's file or folder, which is uploaded, or of a tag as it stands now."""
    if Path(name).exists():
        return client.upload(Path(name)).module_id
    return next((tag.module_id for tag in client.tags() if tag.tag == name), name)

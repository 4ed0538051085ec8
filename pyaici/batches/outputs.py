"""A batch's results in a file, which is also how a second run knows what is done.

A JSON Lines output has a `Record` on each line, and results are appended to it as they come. A
table cannot be appended to, so until it is written they go to a hidden journal of that same form.
At the end the output is replaced in one step, by a file with its rows in the input's order.
"""

import csv
import itertools
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from pyaici.batches.inputs import ROWS_AT_ONCE, Format, format_of, read_rows
from pyaici.batches.records import Item, Record, key_of

Results = Callable[[], Iterable[tuple[Item, Record]]]  # each call begins again

_KEY = "aici_key"  # in a table: the digests of the program and of the row's input
_TABLE_COLUMNS = "result", "reply", "error", "warnings", _KEY
_FIELD = "result."
# Results with more names than this between them are maps, and do not get a column for each.
_MAX_FIELDS = 200
_MAX_TYPE_CHARS = 10_000
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class Earlier(NamedTuple):
    """A success that the file holds."""

    place: str
    key: str
    record: Record


class Output:
    def __init__(self, path: Path, form: Format, like: Path | None = None) -> None:
        """Columns that are carried from the Parquet file `like` keep their types."""
        self._shown, self._path, self._format = path, path.resolve(), form
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file, which results need")
        self._journal = self._path
        if self._format != "jsonl":
            self._journal = self._path.with_name(f".{self._path.name}.journal")
        self._like = like
        self._whole_bytes = 0  # of the journal, without a last line that a kill cut short

    def earlier(self) -> Iterator[Earlier]:
        """Raises `ValueError` if the file is something else."""
        if self._journal != self._path and self._path.exists() and self._path.stat().st_size:
            for place, cells in read_rows(self._shown):
                program, _, key = str(cells.get(_KEY)).partition(":")
                if not key:
                    raise ValueError(f"{place} is not a result; name another file")
                if not cells.get("error"):
                    yield Earlier(place, key, _from_cells(cells, program))
        with suppress(FileNotFoundError), self._journal.open("rb") as file:
            for number, line in enumerate(file, 1):
                place = f"{self._journal}, line {number},"
                try:
                    text = line.decode("utf-8-sig")
                    record = msgspec.json.decode(text, type=Record) if text.strip() else None
                except ValueError:
                    if not line.endswith(b"\n") and b'{"index":'.startswith(line[:9]):
                        return
                    raise ValueError(f"{place} is not a result; name another file") from None
                self._whole_bytes += len(line)
                if record and record.error is None:
                    yield Earlier(place, key_of(record.input), record)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Item, Record], object]]:
        """Call it after `earlier`. What has been appended outlasts a kill."""
        with self._opened(self._journal, "ab+") as file:
            file.truncate(self._whole_bytes)
            file.seek(max(0, self._whole_bytes - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
            yield lambda item, record: (file.write(_line(item, record)), file.flush())

    def replace(self, results: Results) -> None:
        with tempfile.TemporaryDirectory(prefix=".aici-", dir=self._path.parent) as folder:
            staged = Path(folder, self._path.name)
            with self._opened(staged, "wb") as file:
                if self._format == "jsonl":
                    file.writelines(itertools.starmap(_line, results()))
                else:
                    self._write_table(file, results)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(self._path)
        if self._journal != self._path:
            self._journal.unlink(missing_ok=True)

    @contextmanager
    def _opened(self, path: Path, mode: str) -> Iterator[Any]:
        """Whoever may not read the output may not read this either."""
        with path.open(mode) as file:
            if path != self._path and self._path.exists():
                shutil.copymode(self._path, path)
                with suppress(AttributeError, OSError):  # Windows; another user's file
                    os.chown(path, (old := self._path.stat()).st_uid, old.st_gid)
            yield file

    def _write_table(self, file: BinaryIO, results: Results) -> None:
        names, splits = _columns(results)

        def batches() -> Iterator[dict[str, list[Any]]]:
            rows = (_cells(item, record, splits) for item, record in results())
            while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
                yield {name: [row.get(name) for row in batch] for name in names}

        if self._format == "parquet":
            _write_parquet(file, names, batches, self._like)
        else:
            _write_csv(
                file, names, batches(), "\t" if self._shown.suffix.lower() == ".tsv" else ","
            )


def _carried(columns: Mapping[str, Any], is_ours: Callable[[str], bool]) -> dict[str, Any]:
    """A column with the name of one of ours gets a prefix."""
    carried = {}
    for name, value in columns.items():
        shown = name
        while is_ours(shown) or (shown != name and shown in columns):
            shown = f"input.{shown}"
        carried[shown] = value
    return carried


def _line(item: Item, record: Record) -> bytes:
    line = msgspec.json.encode(record)
    others = {name: value for name, value in item.columns.items() if name not in item.taken}
    if others := _carried(others, Record.__struct_fields__.__contains__):
        line = line[:-1] + b"," + msgspec.json.encode(others)[1:]
    return line + b"\n"


def _is_table_column(name: str) -> bool:
    return name in _TABLE_COLUMNS or name.startswith(_FIELD)


def _columns(results: Results) -> tuple[list[str], bool]:
    """A table's columns, and whether each field of the results has one."""
    carried: dict[str, Any] = {}
    fields: dict[str, Any] = {}
    used = {"error", _KEY}
    for item, record in results():
        carried |= _carried(item.columns, _is_table_column)
        if isinstance(record.result, dict) and record.result:
            fields |= record.result if len(fields) <= _MAX_FIELDS else {}
        elif record.result is not None:
            used.add("result")
        used.update(["reply"] * bool(record.text) + ["warnings"] * bool(record.warnings))
    if not (splits := len(fields) <= _MAX_FIELDS):
        fields, used = {}, used | {"result"}
    ours = [name for name in _TABLE_COLUMNS if name in used]
    return [*carried, *(_FIELD + name for name in fields), *ours], splits


def _cells(item: Item, record: Record, splits: bool) -> dict[str, Any]:
    cells = _carried(item.columns, _is_table_column)
    if splits and isinstance(record.result, dict) and record.result:
        cells |= {_FIELD + name: value for name, value in record.result.items()}
    else:
        cells["result"] = record.result
    return cells | {
        "reply": record.text,
        "error": record.error,
        "warnings": "\n".join(record.warnings),
        _KEY: f"{record.program}:{key_of(item.input)}",
    }


def _from_cells(cells: dict[str, Any], program: str) -> Record:
    """A record that gives these cells again. It need be true to no more, as only they are kept."""
    fields = {n.removeprefix(_FIELD): cell for n, cell in cells.items() if n.startswith(_FIELD)}
    whole = cells.get("result")
    result = whole if whole not in (None, "") else fields or None
    warnings = cells["warnings"].split("\n") if cells.get("warnings") else []
    return Record(0, None, program, result, cells.get("reply") or "", None, warnings)


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    plain = msgspec.to_builtins(value)  # a date or a decimal becomes a string
    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def _inert(value: Any) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula."""
    is_beyond_json = isinstance(value, float) and not math.isfinite(value)
    text = str(value) if is_beyond_json else _as_text(value) or ""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_csv(
    file: BinaryIO, names: list[str], batches: Iterable[dict[str, list[Any]]], delimiter: str
) -> None:
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    with open(file.fileno(), "w", encoding="utf-8-sig", newline="", closefd=False) as text:
        # With quotes around every cell, none is split where semicolons are the separator.
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_inert, names))
        for batch in batches:
            writer.writerows(map(_inert, row) for row in zip(*batch.values(), strict=True))


def _write_parquet(
    file: BinaryIO,
    names: list[str],
    batches: Callable[[], Iterable[dict[str, list[Any]]]],
    like: Path | None,
) -> None:
    """A column whose values have no one type holds them as JSON."""
    import pyarrow as pa  # slow to import
    from pyarrow import parquet

    known = parquet.read_schema(like) if like and format_of(like) == "parquet" else []
    given = _carried({field.name: field.type for field in known}, _is_table_column)
    types = {name: given.get(name, pa.null()) for name in names}
    as_json: set[str] = set()
    for batch in batches():
        for name in types.keys() - given.keys() - as_json:
            try:
                kinds = types[name], pa.array(batch[name]).type
                both = [pa.schema([(name, kind)]) for kind in kinds]
                types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError):
                as_json.add(name)
            if len(str(types[name])) > _MAX_TYPE_CHARS:  # a struct with a field for every key
                as_json.add(name)
    as_json |= {name for name, kind in types.items() if "struct<>" in str(kind)}  # not in Parquet
    for batch in batches():
        # A batch may not fit the type that suits them all, as when a huge integer meets a float.
        for name in [n for n in types.keys() - as_json if "double" in str(types[n])]:
            try:
                pa.array(batch[name], types[name])
            except pa.ArrowException:
                as_json.add(name)
    types |= dict.fromkeys([*as_json, "error"], pa.string())
    with parquet.ParquetWriter(file, schema := pa.schema(types.items())) as writer:
        for batch in batches():
            batch |= {name: list(map(_as_text, batch[name])) for name in as_json}
            writer.write_table(pa.table(batch, schema))

"""Rows from JSON Lines, CSV, Parquet or a folder of texts, read a few at a time."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import msgspec

from vllm_aici.text import RepeatedKey, check_keys, decode_text

Format = Literal["jsonl", "csv", "parquet", "folder"]
ROWS_AT_ONCE = 1024

_SUFFIXES: dict[str, Format] = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_DELIMITERS = ",;\t|"
_MAX_CELL_CHARS = 1 << 30


class Row(NamedTuple):
    place: str  # for messages
    value: Any  # a dict of its columns; in JSON Lines, any value


def format_of(path: Path) -> Format:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} names a workbook; use a .csv file, which spreadsheets read too")
    return "folder" if path.is_dir() else _SUFFIXES.get(path.suffix.lower(), "jsonl")


def read_rows(path: Path, skip: Path | None = None) -> Iterator[Row]:
    """Raises `ValueError` with the place of a fault. `skip` is a file of a folder to leave out."""
    match format_of(path):
        case "folder":
            return _files(path, skip and skip.resolve())
        case "parquet":
            return _parquet(path)
        case "csv":
            return _csv(path)
    return _lines(path)


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of this name, or else the one that a header spells like "First Name"."""
    if name in (columns := list(columns)):
        return name
    alike = [column for column in columns if _plain(column) == _plain(name)]
    return alike[0] if len(alike) == 1 else None


def need_column(name: str, row: Row, advice: str = "") -> str:
    columns = row.value if isinstance(row.value, dict) else {}
    if (column := find_column(name, columns)) is None:
        found = f"; it has {', '.join(map(repr, columns))[:400]}" if columns else ""
        raise ValueError(f"{row.place} has no column {name!r}{found}{advice}")
    return column


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not valid UTF-8; save it as UTF-8") from None


def _lines(path: Path) -> Iterator[Row]:
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                place = f"{path}, line {number},"
                try:
                    value = msgspec.json.decode(line)
                    check_keys(line)
                except RepeatedKey as error:
                    raise ValueError(f"{place} is ambiguous: {error}") from None
                except (msgspec.DecodeError, RecursionError) as error:
                    cause = f"{place} is not one JSON value, as each line must be: {error}"
                    raise ValueError(cause) from None
                yield Row(place, value)


def _csv(path: Path) -> Iterator[Row]:
    """Every cell stays text, so that an id such as 007 keeps its zeros."""
    csv.field_size_limit(_MAX_CELL_CHARS)
    with _opened(path) as file:
        first = next((line for line in file if line.strip()), "")
        declared = re.fullmatch(r"sep=(.)\s*", first)  # Excel's
        bare = re.sub(r'"[^"]*"', "", first)
        delimiter = declared[1] if declared else max(_DELIMITERS, key=bare.count)
        file.seek(0)
        is_spaced = f"{delimiter} " in bare  # if the header is, so are the rows
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        header: list[str] = []
        try:
            for cells in reader:
                place = f"{path}, line {reader.line_num},"
                if not "".join(cells).strip() or (not header and cells[0].startswith("sep=")):
                    continue
                if header:
                    yield Row(place, _by_name(header, cells, place))
                else:
                    header = _header(cells, place)
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}, is not valid CSV: {error}") from None


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{place} names the column {twice[0]!r} twice")
    # Pandas writes its index first, under no name.
    return [names[0] or "column 1", *names[1:]]


def _by_name(header: list[str], cells: list[str], place: str) -> dict[str, str]:
    cells = cells + [""] * (len(header) - len(cells))  # some programs leave out the empty ones
    for number, cell in enumerate(cells, 1):
        if cell.strip() and not (number <= len(header) and header[number - 1]):
            raise ValueError(
                f"{place} has a value in column {number}, which has no name. The file must begin "
                "with its header, and a cell that holds the separator needs quotes"
            )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa  # slow to import
    from pyarrow import parquet

    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            _header(file.schema_arrow.names or [""], f"{path}")
            batches = (_in_microseconds(batch, path) for batch in file.iter_batches(ROWS_AT_ONCE))
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield Row(f"{path}, row {number},", row)
    except pa.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _in_microseconds(batch: Any, path: Path) -> Any:
    """Times in nanoseconds would be read as pandas's own types, which JSON cannot hold."""
    import pyarrow as pa

    def coarse(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct([field.with_type(coarse(field.type)) for field in kind])
        if pa.types.is_list(kind):
            return pa.list_(kind.value_field.with_type(coarse(kind.value_type)))
        if pa.types.is_timestamp(kind) and kind.unit == "ns":
            return pa.timestamp("us", kind.tz)
        return pa.duration("us") if kind == pa.duration("ns") else kind

    for index, field in enumerate(batch.schema):
        try:
            batch = batch.set_column(index, field.name, batch[index].cast(coarse(field.type)))
        except pa.ArrowInvalid:
            cause = f"{path} has times finer than a microsecond in {field.name!r}"
            raise ValueError(f"{cause}; round them, or save them as text") from None
    return batch


def _files(folder: Path, skip: Path | None) -> Iterator[Row]:
    """Each file that is not hidden, in any subfolder, as `file` and `text`."""

    def fail(error: OSError) -> None:
        raise error

    for root, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(root, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file() and path.resolve() != skip:
                name = path.relative_to(folder).as_posix().encode(errors="replace").decode()
                text = decode_text(path.read_bytes(), str(path)).replace("\r\n", "\n")
                yield Row(str(path), {"file": name, "text": text})

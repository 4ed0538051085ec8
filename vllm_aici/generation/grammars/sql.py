"""SQL over known tables: a grammar for their names, and SQLite's own word on the rest.

A query names its columns before its tables, so no mask can tell whether a column is in scope.
"""

import json
import re
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from vllm_aici import isolation
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.grammars import bundled

Tables = Mapping[str, Sequence[str]]

MAX_RETRIES = 32
MAX_COLUMNS = 5000  # in all tables

_FUNCTIONS = """
    abs avg coalesce count date datetime group_concat ifnull instr julianday length lower ltrim max
    min nullif replace round rtrim strftime substr sum time total trim upper
    """.split()  # noqa: SIM905

# These replace rules of `sql.lark`. A longer alias could not be told from a misspelt column.
_KNOWN_NAMES = """
known_query: known_compound
known_source: (TABLE | known_subquery) (S ("AS" S)? ALIAS)?
known_qualifier: TABLE | ALIAS
known_column: COLUMN | ALIAS "." COLUMN | QUALIFIED
known_function: FUNCTION
ALIAS: /[A-Za-z][A-Za-z0-9]?[0-9]?/ & NAME & ~TABLE
"""


def grammar(tables: Tables) -> str:
    """Raises `RuntimeError` for tables that SQLite would not create."""
    _connect(tables).close()
    general = bundled("sql").source
    rules = dict(re.findall(r"(?m)^([a-z]+):(.*(?:\n +\|.*)*)", general))
    names = "|".join(rules.keys() - {"start", "comma", "limit"})
    copies = (
        re.sub(rf"\b({names})\b", r"known_\1", f"{name}:{body}")
        for name, body in rules.items()
        if re.fullmatch(names, name) and f"known_{name}:" not in _KNOWN_NAMES
    )
    qualified = (f'{_any([table])} "." {_any(columns)}' for table, columns in tables.items())
    # WITH makes up tables and columns, so such a query has only the check.
    return "\n".join(
        [
            general.replace("start: query", "start: (with compound | known_query)"),
            *copies,
            _KNOWN_NAMES,
            f"TABLE: {_any(tables)}",
            f"COLUMN: {_any(column for columns in tables.values() for column in columns)}",
            f"QUALIFIED: {' | '.join(qualified)}",
            f"FUNCTION: /{'|'.join(_FUNCTIONS)}|{'|'.join(_FUNCTIONS).upper()}/",
        ]
    )


class PrepareCheck:
    """A `Check` on the whole query."""

    pending_from = 0

    def __init__(self, tables: Tables) -> None:
        isolation.require_private()  # nested subqueries can take SQLite long to prepare
        self._tables = tables
        self._retries = 0

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        if not final:
            return None
        try:
            with closing(_connect(self._tables)) as database:
                database.execute("EXPLAIN " + text.decode())
        except sqlite3.Error as error:
            self._retries += 1
            if self._retries > MAX_RETRIES:
                raise RuntimeError(f"no valid SQL after {MAX_RETRIES} retries: {error}") from None
            start = _culprit(text, str(error), self._retries)
            return Fault(start, len(text) + 1, f"SQLite's error: {error}", avoid=True)
        return None

    def rewind(self, length: int) -> None:
        pass


def _culprit(text: bytes | bytearray, message: str, attempt: int) -> int:
    """Where to go back to: the name that `message` blames, or a clause if that does not help."""
    blamed = re.search(r"(?:: |function )([^:]+?)(?:\(\))?$", message)
    parts = map(re.escape, blamed[1].split(".")) if blamed else ()
    name = b'"?\\."?'.join(part.encode() for part in parts)
    found = re.search(rb'(?i)(?<![\w."])"?%b(?!\w)' % name, text) if name else None
    if found is None:
        clauses = [*re.finditer(rb"\b(?:SELECT|FROM|WHERE|BY|HAVING|ON) ?", text)]
        return clauses[-1 - (attempt - 1) % len(clauses)].end()
    # By turns the column and its qualifier, as either may be the mistake.
    return found.start() + (found[0].rfind(b".") + 1) * (attempt % 2)


def _connect(tables: Tables) -> sqlite3.Connection:
    if not tables or sum(map(len, tables.values())) > MAX_COLUMNS:
        raise RuntimeError(f"bad tables: give at least one, and at most {MAX_COLUMNS} columns")
    database = sqlite3.connect(":memory:")
    for table, columns in tables.items():
        try:
            if isinstance(columns, str) or not (table and columns and all(columns)):
                raise ValueError("it needs a name, and a list of named columns")
            database.execute(f"CREATE TABLE {_quoted(table)} ({', '.join(map(_quoted, columns))})")
        except (sqlite3.Error, ValueError) as error:
            database.close()
            raise RuntimeError(f"bad table {table!r}: {error}") from None
    return database


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _any(names: Iterable[str]) -> str:
    """A terminal for these names: in quotation marks, or bare where they may be."""
    distinct = list(dict.fromkeys(names))
    bare = " | ".join(json.dumps(name) for name in distinct)
    return f"(({bare}) & BARE_NAME | {' | '.join(json.dumps(_quoted(n)) for n in distinct)})"

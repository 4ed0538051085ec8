"""From a row of a file to a typed program's arguments."""

import inspect
from contextlib import suppress
from typing import Any

import msgspec
import pydantic

from pyaici.batches.inputs import Row, find_column, need_column
from pyaici.typed.program import Program


class Parameters:
    def __init__(self, program: Program[..., Any], cells_are_text: bool) -> None:
        self._parameters = inspect.signature(program).parameters
        self._adapters = program.adapters
        self._cells_are_text = cells_are_text
        self._first = next(iter(self._parameters), "")
        self._required = [n for n, p in self._parameters.items() if p.default is p.empty]

    def by_name(self, row: Row, first: str | None) -> tuple[dict[str, Any], list[str]] | None:
        """The arguments that a row has columns for, and those columns.

        `first` names the first parameter's column. `None` means that the row is one value for it.
        """
        if not isinstance(row.value, dict) or not self._parameters:
            return None
        found = {name: find_column(name, row.value) for name in self._parameters}
        if first:
            found[self._first] = need_column(first, row)
        elif self._is_one_value(row.value, found[self._first]):
            return None
        if missing := [name for name in self._required if found[name] is None]:
            need_column(missing[0], row, ". Name it with --column" * (missing[0] == self._first))
        # In the row's order, which is how files of format 1 have them.
        names = {column: name for name, column in reversed(found.items()) if column}
        arguments = {names[c]: self._cell(names[c], v) for c, v in row.value.items() if c in names}
        given = {name: value for name, value in arguments.items() if value is not msgspec.UNSET}
        return given, list(names)

    def argument(self, value: Any) -> dict[str, Any]:
        is_by_name = isinstance(value, dict) and value.keys() <= self._parameters.keys()
        return value if is_by_name else {self._first: value}

    def _is_one_value(self, row: dict[str, Any], column: str | None) -> bool:
        """Whether the first parameter is an object, which the whole row is meant for."""
        if row.keys() <= self._parameters.keys() or self._required[1:]:
            return False
        if column and self._fits(self._first, self._cell(self._first, row[column])):
            return False
        try:
            self._adapters[self._first].validate_python(row)
        except pydantic.ValidationError as error:
            return all(each["type"] == "missing" or each["input"] != row for each in error.errors())
        return True

    def _cell(self, name: str, value: Any) -> Any:
        """A table has no way to leave a value out, and CSV none to write a list but as JSON."""
        is_empty = value is None or (self._cells_are_text and value == "")
        if is_empty and name not in self._required and not self._fits(name, value):
            return msgspec.UNSET
        if self._cells_are_text and not self._fits(name, value):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(value or "null")
        return value

    def _fits(self, name: str, value: Any) -> bool:
        try:
            self._adapters[name].validate_python(value)
        except pydantic.ValidationError:
            return False
        return True

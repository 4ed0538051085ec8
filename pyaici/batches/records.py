"""A batch's inputs and results, whichever kind of file holds them."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

_MAX_KINDS = 10  # of failure, and of warning, that a summary tells apart


class Item(NamedTuple):
    input: Any  # all that the run depends on
    columns: Mapping[str, Any] = MappingProxyType({})  # of its row
    taken: frozenset[str] = frozenset()  # those of the columns that `input` holds


class Answer(NamedTuple):
    result: Any = None
    text: str = ""
    warnings: Sequence[str] = ()
    tokens: int = 0  # generated


class Record(msgspec.Struct, omit_defaults=True):
    """What became of one input. It is a line of a JSON Lines output, beside the row's columns."""

    index: int
    input: Any
    program: str  # a digest of the controller and the options
    result: Any = None
    text: str = ""
    error: str | None = None
    warnings: list[str] = []


def key_of(value: Any) -> str:
    """A digest by which an input's result is found again."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]


class Tally(Counter[str]):
    """Counts messages. Those that differ only in their numbers are one kind, shown by the first."""

    def __init__(self) -> None:
        super().__init__()
        self._firsts: dict[str, str] = {}

    def add(self, message: str) -> None:
        line = message.strip().rpartition("\n")[2][:200]  # a traceback ends with its cause
        kind = re.sub(r"\d+", "", line)
        if kind not in self._firsts and len(self._firsts) < _MAX_KINDS:
            self._firsts[kind] = line
        self[self._firsts.get(kind, "others")] += 1


@dataclass
class Summary:
    done: int = 0  # now
    kept: int = 0  # from an earlier run
    dropped: int = 0  # earlier results whose inputs are gone
    failures: Tally = field(default_factory=Tally)
    warnings: Tally = field(default_factory=Tally)
    tokens: int = 0
    seconds: float = 0.0

    def lines(self) -> list[str]:
        before = f" ({self.kept} of them before)" if self.kept else ""
        counts = f"{self.done + self.kept} done{before}, {self.failures.total()} failed"
        lines = [f"{counts}; {self.tokens} tokens generated in {self.seconds:.1f} s"]
        for verb, tally in ("failed", self.failures), ("warned", self.warnings):
            lines += [f"  {count} {verb}: {message}" for message, count in tally.most_common()]
        if self.dropped:
            lines.append(f"  {self.dropped} earlier results were dropped: their inputs are gone")
        return lines

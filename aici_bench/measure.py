"""Interleaved trials, and the rows that sum them up."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from textwrap import shorten
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

Trial = TypeVar("Trial")
Comparison = Literal["ratio", "difference", "value"]


class Goal(NamedTuple):
    relation: Literal["at most", "at least"]
    bound: float

    def is_met_by(self, figure: float) -> bool:
        return figure <= self.bound if self.relation == "at most" else figure >= self.bound


class Row(msgspec.Struct, frozen=True):
    """`figure` is the median over the repeats, and `low` and `high` are its extremes."""

    workload: str
    measure: str
    unit: str = ""
    value: float | None = None
    baseline: str = ""
    baseline_value: float | None = None
    comparison: str = ""
    figure: float | None = None
    low: float | None = None
    high: float | None = None
    repeats: int = 0
    goal: str = ""
    verdict: Literal["", "met", "missed", "not measured", "not comparable", "failed"] = ""
    note: str = ""


class Trials:
    def __init__(
        self,
        workload: str,
        repeats: int,
        progress: Callable[[str], None],
        schemas: Sequence[Any] = (),
    ) -> None:
        self.schemas = schemas  # the user's own
        self.repeats = repeats
        self.rows: list[Row] = []
        self._workload = workload
        self._progress = progress

    def interleave(self, arms: Mapping[str, Callable[[], Trial]]) -> dict[str, list[Trial]]:
        """Run every arm once in each repeat. They take turns to go first."""
        names = list(arms)
        results: dict[str, list[Trial]] = {name: [] for name in names}
        for repeat in range(self.repeats):
            turn = repeat % len(names)
            for name in names[turn:] + names[:turn]:
                self._progress(f"{name}, {repeat + 1} of {self.repeats}")
                results[name].append(arms[name]())
        return results

    def add(
        self,
        measure: str,
        unit: str,
        values: Sequence[float],
        baseline: tuple[str, Sequence[float]] | None = None,
        comparison: Comparison = "ratio",
        goal: Goal | None = None,
        note: str = "",
        replies: tuple[Sequence[object], Sequence[object]] = ((), ()),
    ) -> None:
        """Each value is compared with the baseline's of the same repeat, so drift cancels.

        `replies` are what we and the baseline wrote meanwhile. Unless they are the same, the two
        did different work, and the row gets no figure.
        """
        name, others = baseline or ("", ())
        if baseline is None:
            comparison, figures = "value", values
        elif comparison == "ratio":
            figures = [a / b for a, b in zip(values, others, strict=True)]
        else:
            figures = [a - b for a, b in zip(values, others, strict=True)]
        figure = statistics.median(figures)
        row = Row(
            self._workload,
            measure,
            unit,
            _rounded(statistics.median(values)),
            name,
            _rounded(statistics.median(others)) if others else None,
            comparison,
            figure=_rounded(figure),
            low=_rounded(min(figures)),
            high=_rounded(max(figures)),
            repeats=len(figures),
            goal=f"{goal.relation} {goal.bound:g}" if goal else "",
            verdict="" if goal is None else "met" if goal.is_met_by(figure) else "missed",
            note=note,
        )
        if differing := [pair for pair in zip(*replies, strict=True) if pair[0] != pair[1]]:
            ours, theirs = (shorten(repr(reply), 60) for reply in differing[0])
            note = f"{len(differing)} of {len(replies[0])} replies differ: {ours} against {theirs}"
            none = dict.fromkeys(("figure", "low", "high"))
            row = msgspec.structs.replace(row, **none, verdict="not comparable", note=note)
        self.rows.append(row)

    def skip(self, measure: str, reason: str) -> None:
        self.rows.append(Row(self._workload, measure, verdict="not measured", note=reason))

    def fail(self, measure: str, cause: str) -> None:
        self.rows.append(Row(self._workload, measure, verdict="failed", note=cause))


def at_most(bound: float) -> Goal:
    return Goal("at most", bound)


def at_least(bound: float) -> Goal:
    return Goal("at least", bound)


def _rounded(number: float) -> float:
    return float(f"{number:.5g}")

"""What one run adds to the metrics that are kept by preset and controller."""

import re
from collections import Counter
from typing import Literal, NamedTuple

import msgspec

from vllm_aici.core.events import RunSpec, Usage

Metric = Literal["events", "rewinds", "held_micros", "preset_failures", "drafted", "accepted"]
OTHER = "other"  # stands for any label that a client could have chosen, or that is one too many
MAX_NAMES = 64  # of `count`, in one run


class Series(NamedTuple):
    metric: Metric
    preset: str
    controller: str
    name: str

    def encode(self) -> str:
        """As a key of `Context.counts`."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, key: str) -> "Series | None":
        return msgspec.json.decode(key, type=cls) if key.startswith("[") else None


class Tally:
    def __init__(self, spec: RunSpec) -> None:
        self.counts: Counter[Series] = Counter()
        self._preset = spec.stack.preset
        self._labels = spec.labels
        self._is_taken = False
        # The host cannot tell which entry an edit came from. So that goes to all of a preset's
        # entries, and without a preset to the outermost.
        outer = spec.labels[: max(1, spec.stack.private)]
        self.controller = "+".join(label or OTHER for label in outer) or OTHER

    def add(self, metric: Metric, n: int = 1, name: str = "") -> None:
        self.counts[Series(metric, self._preset, self.controller, name)] += n

    def add_event(self, entry: int, name: str, n: int) -> None:
        label = self._labels[entry] if entry < len(self._labels) else ""
        series = Series("events", self._preset, label or OTHER, name)
        has_room = series in self.counts or len(self.counts) < MAX_NAMES
        if not (label and has_room and re.fullmatch(r"[\w.:-]{1,64}", name, re.ASCII)):
            series = series._replace(name=OTHER)
        self.counts[series] += n

    def drop_entries(self, count: int) -> None:
        """The run goes on without this many of its outermost entries."""
        self._labels = self._labels[count:]

    def take(self, usage: Usage) -> dict[str, int]:
        """For `Context.counts`, when the run has ended. A second call gives nothing."""
        if self._is_taken:
            return {}
        self._is_taken = True
        if self._preset and usage.drafted:
            self.add("drafted", usage.drafted)
            self.add("accepted", usage.accepted)
        return {series.encode(): n for series, n in self.counts.items()}

    def total(self, metric: Metric) -> int:
        return sum(n for series, n in self.counts.items() if series.metric == metric)

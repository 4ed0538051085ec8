"""The metrics that are kept by preset, controller and side."""

from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from vllm_aici.core.tally import OTHER, Series
from vllm_aici.registry.stacks import Preset

MAX_SERIES = 1000  # of what runs count. Beyond that, new names and controllers become `OTHER`
_BUCKETS_S = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320
_OUTCOMES = "ok", "client_error", "server_error", "aborted"
_VERDICTS = "same", "changed", "failed", "skipped"


class PresetMetrics:
    def __init__(self, model: str, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"vllm:aici_{name}", text, ["model_name", *labels], registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            labels = "model_name", "preset", "side"
            return Histogram(
                f"vllm:aici_{name}", text, labels, registry=registry, buckets=_BUCKETS_S
            )

        self._model = model
        self._known: set[Series] = set()
        run = "preset", "controller", "side"
        self._of_runs = {
            "events": counter("events", "What controllers have counted.", *run, "name"),
            "preset_failures": counter("preset_failures", "Runs that failed.", *run, "on_error"),
            "rewinds": counter("rewinds", "Times that a controller took text back.", *run),
            "held_micros": counter("held_seconds", "Time for which text was held back.", *run),
            "drafted": counter("preset_drafted_tokens", "Guessed tokens that were checked.", *run),
            "accepted": counter("preset_accepted_tokens", "Guessed tokens that were right.", *run),
        }
        self._requests = counter(
            "preset_requests", "Requests that a preset covers.", "preset", "side", "outcome"
        )
        self._first_text = histogram("preset_first_text_seconds", "Time to a reply's first text.")
        self._whole = histogram("preset_request_seconds", "Time to a reply's end.")
        self._verdicts = counter(
            "shadow_replies", "What a preset would have done to a reply.", "preset", "verdict"
        )
        self._reloads = counter("preset_reloads", "New contents of the presets' file.", "outcome")
        self._stale = Gauge(
            "vllm:aici_presets_stale",
            "1 while the presets' file is bad, and an earlier one is in force.",
            ["model_name"],
            registry=registry,
            multiprocess_mode="livemax",
        )

    def show(self, presets: Iterable[Preset], is_stale: bool) -> None:
        """Start the series that alarms watch at 0, or Prometheus would miss their first rise."""
        self._stale.labels(self._model).set(is_stale)
        for outcome in "good", "bad":
            self._reloads.labels(self._model, outcome)
        for preset in presets:
            side = "shadow" if preset.mode == "shadow" else "stack"
            for outcome in _OUTCOMES:
                self._requests.labels(self._model, preset.name, side, outcome)
            for verdict in _VERDICTS if side == "shadow" else ():
                self._verdicts.labels(self._model, preset.name, verdict)
            if controller := "+".join(preset.resolved().labels):
                on_error = "fail" if side == "shadow" else preset.on_error
                failures = Series("preset_failures", preset.name, controller, on_error)
                rewinds = Series("rewinds", preset.name, controller, "")
                self.record({failures.encode(): 0, rewinds.encode(): 0}, side)

    def record(self, counts: Mapping[str, int], side: str = "stack") -> None:
        """Take from a `Context.counts` what runs have tallied."""
        for key, count in counts.items():
            if (series := Series.decode(key)) is None:
                continue
            if (series.metric, side) == ("held_micros", "shadow"):
                continue  # nothing was held from the client, however long the retelling took
            if series not in self._known and len(self._known) >= MAX_SERIES:
                name = OTHER if series.metric == "events" else series.name
                series = series._replace(controller=OTHER, name=name)
            self._known.add(series)
            labels = self._model, series.preset, series.controller, side
            counter = self._of_runs[series.metric].labels(*labels, *filter(None, [series.name]))
            counter.inc(count / 1e6 if series.metric == "held_micros" else count)

    def count_request(
        self, preset: str, side: str, status: int, first_text_s: float | None, whole_s: float
    ) -> None:
        outcome = "aborted" if status == 499 else _OUTCOMES[max(0, status // 100 - 3)]
        self._requests.labels(self._model, preset, side, outcome).inc()
        if outcome == "ok":
            self._first_text.labels(self._model, preset, side).observe(first_text_s or whole_s)
            self._whole.labels(self._model, preset, side).observe(whole_s)

    def count_verdict(self, preset: str, verdict: str, counts: Mapping[str, int]) -> None:
        self.record(counts, "shadow")
        self._verdicts.labels(self._model, preset, verdict).inc()

    def count_reload(self, is_good: bool) -> None:
        self._reloads.labels(self._model, "good" if is_good else "bad").inc()

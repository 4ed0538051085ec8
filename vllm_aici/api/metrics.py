"""The plugin's part of vLLM's `/metrics`."""

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge

from vllm_aici.api.preset_metrics import PresetMetrics


class Metrics:
    def __init__(self, model: str, registry: CollectorRegistry = REGISTRY) -> None:
        self.presets = PresetMetrics(model, registry)
        self._model = model
        labels = ["model_name", "engine"]

        def counter(name: str, text: str, *more: str) -> Counter:
            return Counter(f"vllm:aici_{name}", text, [*labels, *more], registry=registry)

        self._runs = counter("runs", "Runs that ended.", "finished_reason")
        self._gauges = {
            name: Gauge(
                f"vllm:aici_{name}", text, labels, registry=registry, multiprocess_mode="mostrecent"
            )
            for name, text in {
                "live_sequences": "Live forks.",
                "waiting_runs": "Runs that wait for their client to answer an ask.",
                "queued_runs": "Runs that wait for their first sandbox.",
                "queued_forks": "Calls of fork that wait for sandboxes.",
            }.items()
        }
        self._seconds = counter("controller_seconds", "CPU time that controllers report.")
        self._counters = {
            name: counter(name, text)
            for name, text in {
                "forks": "Sequences made by a fork.",
                "forced_tokens": "Tokens that controllers appended.",
                "sampled_tokens": "Tokens sampled for controllers.",
                "backtracked_tokens": "Tokens that controllers removed.",
                "drafted_tokens": "Guessed tokens that forward passes checked.",
                "accepted_tokens": "Guessed tokens that the model drew too.",
                "late_steps": "Answers that missed the step timeout.",
                "sandbox_kills": "Controllers that were killed or died.",
            }.items()
        }

    def record(self, engine: int, gauges: dict[str, int], counts: dict[str, int]) -> None:
        self.presets.record(counts)
        labels = self._model, str(engine)
        for name, value in gauges.items():
            self._gauges[name].labels(*labels).set(value)
        self._seconds.labels(*labels).inc(counts.get("controller_micros", 0) / 1e6)
        for name, counter in self._counters.items():
            counter.labels(*labels).inc(counts.get(name, 0))
        for name, count in counts.items():
            if name.startswith("runs:"):
                self._runs.labels(*labels, name.removeprefix("runs:")).inc(count)

"""A server's presets at work: it reloads their file, and measures the requests that they cover."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm_aici.api.metrics import Metrics
from vllm_aici.api.shadow import PlainReply, Shadows
from vllm_aici.errors import Refusal
from vllm_aici.generation.replies import check_parser
from vllm_aici.registry import Registry
from vllm_aici.registry.access import Caller
from vllm_aici.registry.presets import Assignment, Presets
from vllm_aici.registry.stacks import Preset, Stacks
from vllm_aici.vocabulary import Vocabulary

_WATCHES = re.compile(rb"\bwatch\(|\bguards\.run\(")


class Rollout:
    """Make it before the model loads, so that a bad file fails quickly, and `start` it after."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.stacks = Stacks(registry)
        self.presets = Presets(registry)
        self.presets.require(self.presets.check_arguments)
        self._stop = threading.Event()

    def start(
        self,
        metrics: Metrics,
        vocabulary: Vocabulary,
        max_model_len: int,
        is_model: Callable[[str], bool],
    ) -> None:
        def check_name(preset: Preset) -> None:
            if is_model(preset.name):
                raise Refusal("that is already the name of a model")

        def check_calls(preset: Preset) -> None:
            """A stack that watches a reply has to read the calls in it."""
            if any(_WATCHES.search(entry.program.source) for entry in preset.entries):
                try:
                    check_parser(vocabulary.spec.tool_parser)
                except ValueError as error:
                    raise Refusal(str(error)) from None

        self._metrics = metrics
        self._shadows = Shadows(vocabulary, self.registry.config, max_model_len)
        for check in check_name, check_calls, self._shadows.check:
            self.presets.require(check)
        if self.registry.config.presets:
            self._show_presets()
            watch = partial(self.presets.watch, self._stop, self._on_reload)
            threading.Thread(target=watch, name="aici-presets", daemon=True).start()

    def close(self) -> None:
        self._stop.set()
        self._shadows.close()

    def observe(self, assignment: Assignment) -> "Observation":
        return Observation(assignment, self._metrics, self._shadows)

    def describe(self, caller: Caller) -> dict[str, Any]:
        """What a preset consists of, and what is wrong with the file, is for the operator alone."""
        error = self.presets.error
        if error and not caller.is_admin:
            error = "the file is bad; the server's log says why"
        return {"presets": self.presets.table.describe(caller.is_admin), "error": error}

    def _on_reload(self, is_good: bool) -> None:
        self._metrics.presets.count_reload(is_good)
        self._show_presets()

    def _show_presets(self) -> None:
        presets = self.presets
        self._metrics.presets.show(presets.table.presets.values(), is_stale=bool(presets.error))


class Observation:
    """Follows one request. Where no preset covers that, it does nothing."""

    def __init__(self, assignment: Assignment, metrics: Metrics, shadows: Shadows) -> None:
        self.in_shadow = assignment.side == "shadow"
        self._preset, self._side = assignment
        self._metrics = metrics.presets
        self._shadows = shadows
        self._started = time.monotonic()
        self._first_text_s: float | None = None
        self._has_ended = False

    @contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.end(refusal.status)
            raise

    def on_text(self) -> None:
        if self._first_text_s is None:
            self._first_text_s = time.monotonic() - self._started

    def on_reply(self, reply: PlainReply) -> None:
        """For each choice that has ended, if the request is `in_shadow`."""
        assert self._preset is not None
        report = partial(self._metrics.count_verdict, self._preset.name)
        self._shadows.examine(self._preset, reply, report)

    def end(self, status: int = 499) -> None:
        """Only the first call counts. The default status stands for a client that has gone."""
        if self._preset and not self._has_ended:
            self._has_ended, whole_s = True, time.monotonic() - self._started
            self._metrics.count_request(
                self._preset.name, self._side, status, self._first_text_s, whole_s
            )

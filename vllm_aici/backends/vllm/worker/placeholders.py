"""Fills in the token that a `Reload` awaits. It is on the device, and nothing waits for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vllm_aici.backends.vllm.worker.messages import Reload


class PlaceholderHook:
    def __init__(self, runner: Any, load: Callable[[np.ndarray], Any]) -> None:
        self._states = runner.req_states
        self._load = load
        self._waiting: list[Reload] = []
        self._sampled: Any = None
        runner.add_requests = partial(self._add_requests, runner.add_requests)
        # The GPU runner counts a request's tokens there, for its penalties.
        if apply := getattr(runner.sampler, "apply_staged_writes", None):
            runner.sampler.apply_staged_writes = partial(self._fill_first, apply)

    def _add_requests(self, add: Any, step: Any) -> None:
        new = step.scheduled_new_reqs
        self._waiting = [each for each in new if isinstance(each, Reload) and each.awaits_token]
        if self._waiting:
            self._sampled = self._states.last_sampled_tokens[self._slots(), 0]
        add(step)
        self._fill()

    def _fill_first(self, apply: Any) -> None:
        self._fill()
        apply()

    def _fill(self) -> None:
        if self._waiting:
            positions = self._load(np.array([each.num_computed_tokens for each in self._waiting]))
            # The GPU runner keeps its tensor in a wrapper.
            tokens = getattr(self._states.all_token_ids, "gpu", self._states.all_token_ids)
            tokens[self._slots(), positions] = self._sampled.to(tokens.dtype)
            self._waiting = []

    def _slots(self) -> Any:
        slots = self._states.req_id_to_index
        return self._load(np.array([slots[each.req_id] for each in self._waiting]))

"""Fills in the token that a `Reload` awaits. It is on the device, and nothing waits for it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vllm_aici.backends.vllm.worker.messages import Reload


class PlaceholderHook:
    def __init__(self, runner: Any, load: Callable[[np.ndarray], Any]) -> None:
        self._states = runner.req_states
        self._load = load
        self._add_requests, runner.add_requests = runner.add_requests, self.add_requests

    def add_requests(self, step: Any) -> None:
        waiting = [r for r in step.scheduled_new_reqs if isinstance(r, Reload) and r.awaits_token]
        if not waiting:
            self._add_requests(step)
            return
        sampled = self._states.last_sampled_tokens[self._slots(waiting), 0]
        self._add_requests(step)
        positions = self._load(np.array([request.num_computed_tokens for request in waiting]))
        # The GPU runner keeps its tensor in a wrapper.
        tokens = getattr(self._states.all_token_ids, "gpu", self._states.all_token_ids)
        tokens[self._slots(waiting), positions] = sampled.to(tokens.dtype)

    def _slots(self, requests: list[Reload]) -> Any:
        return self._load(np.array([self._states.req_id_to_index[r.req_id] for r in requests]))

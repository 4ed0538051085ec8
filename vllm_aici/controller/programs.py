"""The logit programs and the readouts that are in force in a guest.

They form layers. `set_logits` changes the innermost, and a `with` block or `rest` starts another.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from vllm_aici.logits.analysis import check_programs, check_total
from vllm_aici.logits.expression import Expr
from vllm_aici.logits.lowering import lower


class Layer(NamedTuple):
    output: Expr | None = None
    observed: Mapping[str, Expr] = {}
    line: str = ""


class Tracking(NamedTuple):
    on: bool = False
    entropy: bool = False
    top: int = 0


class Programs:
    def __init__(self, vocab_size: int, update_sampling: Callable[..., None]) -> None:
        self.layers: tuple[Layer, ...] = (Layer(),)
        self.keys = itertools.count()  # of states
        self._tracking = self._outer_tracking = Tracking()
        self._vocab_size = vocab_size
        self._update_sampling = update_sampling

    def change(self, **changes: Any) -> None:
        self.set_layers((*self.layers[:-1], self.layers[-1]._replace(**changes)))

    def set_layers(self, layers: tuple[Layer, ...]) -> None:
        """Nothing changes if they are refused."""
        unchanged = Expr("logits", self._vocab_size)
        programs = tuple(
            lower(unchanged if output is None else output, observed, line)
            for output, observed, line in layers
            if output is not None or observed
        )
        check_total("layers", len(programs), 16)
        check_programs(programs, self._vocab_size)
        self.layers = layers
        self._update_sampling(programs=programs)
        self.track(self._tracking)

    def track(self, tracking: Tracking) -> None:
        self._tracking = tracking
        on, entropy, top = self._in_force()
        on = on or any(layer.observed for layer in self.layers)
        self._update_sampling(track=on, entropy=entropy, top=top)

    @contextmanager
    def nested(self) -> Iterator[None]:
        """What is in force stays so inside, and what is set inside ends with the block."""
        layers, tracking, outer = self.layers, self._tracking, self._outer_tracking
        self.layers, self._outer_tracking = (*layers, Layer()), self._in_force()
        try:
            yield
        finally:
            self._tracking, self._outer_tracking = tracking, outer
            self.set_layers(layers)

    def _in_force(self) -> Tracking:
        pairs: Any = zip(self._tracking, self._outer_tracking, strict=True)
        return Tracking._make(map(max, pairs))

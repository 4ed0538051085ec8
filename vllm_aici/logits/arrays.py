"""The few array functions in which NumPy and torch differ, so that one evaluator serves both.

Every array has two dimensions, and a row for each sequence. No function of `TorchArrays` makes
the host wait for the device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any

_BLOCK_VALUES = 1 << 18


class NumpyArrays:
    lib: Any = np

    def load(self, values: np.ndarray) -> Array:
        return values

    def in_blocks(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return function(*arrays)

    def arange(self, length: int) -> Array:
        return np.arange(length)[None]

    def cast(self, a: Array, dtype: str) -> Array:
        return a.astype(dtype)

    def copy(self, a: Array) -> Array:
        return a.copy()

    def where(self, condition: Array, a: Array, b: Array, out: Array = None) -> Array:
        return np.where(condition, a, b)

    def fill_where(self, a: Array, condition: Array, value: float) -> None:
        np.copyto(a, value, where=condition)

    def replace_banned(self, a: Array, value: float, in_place: bool = False) -> Array:
        return np.nan_to_num(a, not in_place, np.nan, np.inf, value)

    def take(self, a: Array, indices: Array) -> Array:
        return np.take_along_axis(a, indices, 1)

    def add_at(self, a: Array, rows: Array, columns: Array, values: Array) -> None:
        np.add.at(a, (rows, columns), values)

    def scatter(self, a: Array, indices: Array, values: Array, reduce: str) -> None:
        ufunc = {"sum": np.add, "prod": np.multiply, "amin": np.minimum, "amax": np.maximum}[reduce]
        ufunc.at(a, (np.arange(len(a))[:, None], indices), values)

    def windows(self, a: Array, width: int) -> Array:
        return np.lib.stride_tricks.sliding_window_view(a, width, 1)

    def argsort(self, a: Array) -> Array:
        return np.argsort(a, 1, kind="stable")

    def argtopk(self, a: Array, k: int) -> Array:
        best = np.argpartition(-a, k - 1, 1)[:, :k]
        return self.take(best, np.lexsort((best, -self.take(a, best))))

    def norm(self, a: Array) -> Array:
        return np.linalg.norm(a, axis=1, keepdims=True)

    def logsumexp(self, a: Array) -> Array:
        top = np.nan_to_num(a.max(1, keepdims=True), neginf=0)
        return top + np.log(np.exp(a - top).sum(1, keepdims=True))

    def log_softmax(self, a: Array) -> Array:
        shifted = a - a.max(1, keepdims=True)
        return shifted - self.logsumexp(shifted)

    def softmax(self, a: Array) -> Array:
        return np.exp(self.log_softmax(a))


class TorchArrays:
    def __init__(self, device: Any, load: Callable[[np.ndarray], Array] | None = None) -> None:
        """`load` copies an array to the device without waiting, where the caller can do that."""
        import torch

        self.lib: Any = torch
        self._device = device
        self.load = load or (lambda values: torch.from_numpy(values).to(device))

    def in_blocks(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Apply a function that treats each row by itself.

        A CPU takes a few rows at a time. Mapping the memory for a whole batch's intermediate values
        would take it longer than computing them.
        """
        if not arrays[0].is_cpu:
            return function(*arrays)
        blocks = (a.split(max(2, _BLOCK_VALUES // a.shape[1])) for a in arrays)
        return self.lib.cat([function(*block) for block in zip(*blocks, strict=True)])

    def arange(self, length: int) -> Array:
        return self.lib.arange(length, device=self._device)[None]

    def cast(self, a: Array, dtype: str) -> Array:
        return a.to(getattr(self.lib, dtype))

    def copy(self, a: Array) -> Array:
        return a.clone(memory_format=self.lib.contiguous_format)

    def where(self, condition: Array, a: Array, b: Array, out: Array = None) -> Array:
        if out is None:
            return self.lib.where(condition, a, b)
        return self.lib.where(condition, a, b, out=out)

    def fill_where(self, a: Array, condition: Array, value: float) -> None:
        if not a.is_cpu or condition.any():  # asking a GPU would mean waiting for it
            a.masked_fill_(condition, value)

    def replace_banned(self, a: Array, value: float, in_place: bool = False) -> Array:
        return (a.nan_to_num_ if in_place else a.nan_to_num)(np.nan, np.inf, value)

    def take(self, a: Array, indices: Array) -> Array:
        return a.gather(1, indices)

    def add_at(self, a: Array, rows: Array, columns: Array, values: Array) -> None:
        a.view(-1).index_add_(0, rows * a.shape[1] + columns, values)

    def scatter(self, a: Array, indices: Array, values: Array, reduce: str) -> None:
        a.scatter_reduce_(1, indices, values, reduce)

    def windows(self, a: Array, width: int) -> Array:
        return a.unfold(1, width, 1)

    def argsort(self, a: Array) -> Array:
        return a.argsort(dim=1, stable=True)

    def argtopk(self, a: Array, k: int) -> Array:
        return a.topk(k, 1).indices

    def norm(self, a: Array) -> Array:
        return self.lib.linalg.vector_norm(a, dim=1, keepdim=True)

    def logsumexp(self, a: Array) -> Array:
        """By a fused kernel. torch's own takes four times as long on a CPU, and more memory."""
        top = a.amax(1, keepdim=True)
        return top.where(~top.isfinite(), top - a.log_softmax(1).amax(1, keepdim=True))

    def log_softmax(self, a: Array) -> Array:
        return a.log_softmax(1)

    def softmax(self, a: Array) -> Array:
        return a.softmax(1)


Arrays = NumpyArrays | TorchArrays

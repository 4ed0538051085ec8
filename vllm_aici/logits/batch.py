"""All that happens to rows of logits between the mask and the temperature, and what is read off.

A `Batch` takes rows whose sampling has one shape, whatever their constants. Its readouts are one
array, which `readouts.decode` turns back into values on the host.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from vllm_aici.logits import kernels
from vllm_aici.logits.arrays import Array, Arrays
from vllm_aici.logits.evaluator import Evaluator, Inputs
from vllm_aici.logits.readouts import MAX_LOGIT
from vllm_aici.protocol import Bias, Sampling

# A larger bias would leave float32 too few digits to tell the logits apart.
MAX_BIAS = 1e4


def shape_of(sampling: Sampling) -> Hashable:
    formulas = tuple(program.formula for program in sampling.programs)
    readouts = sampling.track, sampling.entropy, sampling.top, sampling.top_of_result
    return formulas, sampling.bias is None, not sampling.drawn_at, readouts, sampling.top_in_mask


def reads_raw(sampling: Sampling) -> bool:
    ops = (node.op for program in sampling.programs for node in program.formula.nodes)
    return sampling.track or any(op in ("raw", "follower") for op in ops)


class Batch:
    def __init__(
        self, xp: Arrays, samplings: Sequence[Sampling], seeds: Sequence[int], vocab_size: int
    ) -> None:
        self._xp = xp
        self._shape = first = samplings[0]
        self._top = min(first.top, vocab_size)
        self._bias = first.bias and self._load_biases([s.bias for s in samplings if s.bias])
        loaded = xp.load(np.array(seeds, np.int64)[:, None])
        self._evaluators = [
            Evaluator(xp, [s.programs[index] for s in samplings], loaded, vocab_size)
            for index in range(len(first.programs))
        ]
        analyses = [evaluator.analysis for evaluator in self._evaluators]
        self.reads_context = any(a.reads_context for a in analyses)
        self.window = max((a.window for a in analyses), default=0)
        self._columns: list[Array] = []
        self._raw: Array = None
        self._best: Array = None  # the largest raw logit, and its log probability
        self._drawn: Array = None  # the log probabilities that the token is drawn with
        self._heat: Array = None
        if first.track and first.drawn_at:
            self._heat = xp.load(np.array([[s.drawn_at] for s in samplings], np.float32))

    def transform(self, logits: Array, inputs: Inputs) -> Array:
        """Return rows that are safe to sample from. `logits`, in float32, may be overwritten."""
        xp, lib = self._xp, self._xp.lib
        peaks = []
        in_mask = self._read_in_mask(inputs.raw, logits)
        if self._bias:
            xp.add_at(logits, *self._bias)
            peaks.append(lib.amax(logits, 1)[:, None])
        states, followers = inputs.states, inputs.followers
        for evaluator, program in zip(self._evaluators, self._shape.programs, strict=True):
            own = Inputs(inputs.raw, inputs.context, inputs.length, states, followers)
            logits = evaluator.transform(logits, own)
            peaks.append(lib.amax(logits, 1)[:, None])
            states = states[:, len(program.states) :] if program.states else states
            followers = followers[len(program.followers) :]
        self._columns = peaks + ([] if inputs.states is None else [inputs.states])
        if self._shape.track:
            self._raw = raw = inputs.raw
            # A bias names its rows by their places in the whole batch.
            read = self._read(raw, logits) if self._bias else xp.in_blocks(self._read, raw, logits)
            self._best = read[:, :2]
            self._columns += [read[:, 2:], *in_mask]
        if peaks:
            # The host sees the peak, and fails the fork. Until then the row must do no harm.
            xp.fill_where(logits, ~(lib.abs(peaks[-1]) < MAX_LOGIT), 0.0)
        if self._heat is not None:
            self._drawn = xp.log_softmax(logits / self._heat)
        return logits

    def finish(self, sampled: Array) -> tuple[Array, Array]:
        """Given a column of tokens, return the readouts and the new states, or `None` for none."""
        xp, columns, self._columns = self._xp, self._columns, []
        if self._shape.track:
            columns.append(xp.take(self._raw, sampled) - self._best[:, :1] + self._best[:, 1:])
            if self._heat is not None:
                columns.append(xp.take(self._drawn, sampled))
            self._raw = self._drawn = None
        updates = []
        for evaluator in self._evaluators:
            observed, own_updates = evaluator.finish(sampled)
            columns += observed
            updates += own_updates
        readouts: Array = xp.lib.concatenate(columns + updates, 1) if columns else None
        return readouts, readouts[:, -len(updates) :] if updates else None

    def _read(self, raw: Array, result: Array) -> Array:
        """The two columns of `_best`, and then the readouts."""
        xp = self._xp
        logprobs = xp.log_softmax(raw)
        kept = xp.where(result == -math.inf, -math.inf, logprobs)
        if self._bias:
            rows, ids, values = self._bias
            xp.add_at(kept, rows, ids, xp.lib.clip(values, None, 0))
        # As a logarithm, or a tiny mass would round to 0.
        columns = [*(xp.lib.amax(a, 1)[:, None] for a in (raw, logprobs)), xp.logsumexp(kept)]
        del kept
        if self._shape.entropy:
            columns.append(kernels.entropy(xp, logprobs))
        if self._top:
            scores = result - xp.logsumexp(raw) if self._shape.top_of_result else logprobs
            ids = xp.argtopk(scores, self._top)
            columns += xp.cast(ids, "float32"), xp.take(scores, ids)
        return xp.lib.concatenate(columns, 1)

    def _read_in_mask(self, raw: Array, masked: Array) -> list[Array]:
        xp, count = self._xp, self._shape.top_in_mask
        if count is None or not self._shape.track:
            return []
        logprobs = xp.where(masked == -math.inf, -math.inf, xp.log_softmax(raw))
        if not count:
            return [xp.logsumexp(logprobs)]
        ids = xp.argtopk(logprobs, min(count, raw.shape[1]))
        return [xp.logsumexp(logprobs), xp.cast(ids, "float32"), xp.take(logprobs, ids)]

    def _load_biases(self, biases: list[Bias]) -> tuple[Array, Array, Array]:
        ids = np.frombuffer(b"".join(bias.ids for bias in biases), np.int32)
        values = np.frombuffer(b"".join(bias.values for bias in biases), np.float32)
        values = np.where(values == -math.inf, values, values.clip(-MAX_BIAS, MAX_BIAS))
        rows = np.repeat(np.arange(len(biases)), [len(bias.ids) // 4 for bias in biases])
        load = self._xp.load
        return load(rows), load(ids.astype(np.int64)), load(values)

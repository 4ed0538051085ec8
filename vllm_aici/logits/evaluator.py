"""Evaluates one formula for many rows at once.

Each value is an array with a row for each sequence, and one column if it is a single number.
Contexts end together, and a shorter one has -1 in front. No result depends on that padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vllm_aici.logits import kernels
from vllm_aici.logits.analysis import analyze
from vllm_aici.logits.arrays import Array, Arrays
from vllm_aici.logits.operations import CONTEXT, REDUCTIONS, SCANS, SCATTERS
from vllm_aici.protocol import LogitProgram, Node, mask_bytes

# Operations that both libraries have, by their name there. They can write into an operand.
_UFUNCS = {
    **{op: op for op in ("add", "minimum", "maximum", "abs", "exp", "log", "sqrt", "tanh")},
    **{op: f"logical_{op}" for op in ("and", "or", "xor", "not")},
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "lt": "less",
    "le": "less_equal",
    "ne": "not_equal",
}
_PADDING = {"cumsum": 0.0, "cumprod": 1.0}


@dataclass
class Inputs:
    """What changes from step to step. Only what a formula reads has to be there."""

    raw: Array = None  # the model's own logits
    context: Array = None
    length: Array = None
    states: Array = None  # a column for each
    followers: list[Array] = field(default_factory=list)


class Evaluator:
    def __init__(
        self, xp: Arrays, programs: Sequence[LogitProgram], seeds: Array, vocab_size: int
    ) -> None:
        """`programs` has one for each row, and they share a formula that has been checked."""
        self.formula = programs[0].formula
        self.analysis = analyze(self.formula, vocab_size)
        self._xp = xp
        self._rows = len(programs)
        self._seeds = seeds
        self._vocab_size = vocab_size
        self._floats = self._load([program.floats for program in programs], np.float32)
        self._ints = self._load([program.ints for program in programs], np.int64)
        self._sets = self._load([program.sets for program in programs], np.uint8)
        self._constants: dict[int, Array] = {}
        self._values: dict[int, Array] = {}
        self._inputs = Inputs()

    def transform(self, logits: Array, inputs: Inputs) -> Array:
        """Return the new logits. `logits` may be overwritten."""
        self._inputs, self._logits = inputs, logits
        self._run(late=False)
        output, self._logits = self._values[self.formula.output], None
        if not self.analysis.keeps_bans:
            return self._xp.where(logits == -math.inf, -math.inf, output)
        # The caller changes the result in place, and may do so before `finish` reads it.
        return self._xp.copy(output) if self.analysis.output_is_read_late else output

    def finish(self, sampled: Array) -> tuple[list[Array], list[Array]]:
        """Return what is observed, and the new states."""
        self._sampled = sampled
        self._run(late=True)
        values, self._values, self._inputs = self._values, {}, Inputs()
        return [values[i] for i in self.formula.observed], [values[i] for i in self.formula.updates]

    def _run(self, late: bool) -> None:
        values, analysis = self._values, self.analysis
        for index, node in enumerate(self.formula.nodes):
            if analysis.late[index] == late:
                values[index] = self._apply(index, node) if node.args else self._input(index, node)
                for spent in {index, *node.args}:
                    if analysis.last_use[spent] == index:
                        del values[spent]

    def _apply(self, index: int, node: Node) -> Array:
        xp, lib, op = self._xp, self._xp.lib, node.op
        operands = [self._values[arg] for arg in node.args]
        a = operands[0]
        if op in _UFUNCS:
            return getattr(lib, _UFUNCS[op])(*operands, out=self._spare(index, node.args))
        if (op in REDUCTIONS or op in SCANS) and self._is_context(node.args[0]):
            a = xp.where(self._inputs.context >= 0, a, _PADDING.get(op, -math.inf))
        if op in REDUCTIONS:
            return kernels.reduce(xp, op, a, self._is_spent(index, node.args[0]))
        if op in SCATTERS:
            _, indices, values = operands
            if self._is_context(node.args[1]):
                indices = xp.where(self._inputs.context >= 0, indices, -1)
            if node.args[0] == node.args[2] or self._spare(index, node.args[:1]) is None:
                a = xp.copy(a)
            return kernels.scatter(xp, a, indices, values, op.removeprefix("scatter_"))
        match op:
            case "where":
                return xp.where(a, operands[1], operands[2], self._spare(index, node.args[1:]))
            case "eq":
                return a == operands[1]
            case "pow":
                return a ** operands[1]
            case "mod":
                return kernels.mod(xp, a, operands[1])
            case "mix":
                return kernels.mix(a, operands[1])
            case "unit":
                return kernels.unit(xp, a)
            case "float":
                return xp.cast(a, "float32")
            case "int":
                return kernels.to_int(xp, a)
            case "softmax":
                return xp.softmax(a)
            case "log_softmax":
                return xp.log_softmax(a)
            case "cumsum" | "cumprod":
                return getattr(lib, op)(a, 1)
            case "argmax":
                return lib.argmax(a, 1)[:, None]
            case "argsort":
                return xp.argsort(a)
            case "argtopk":
                return xp.argtopk(a, node.size)
            case "repeats":
                if self._is_context(node.args[0]):
                    a = xp.where(self._inputs.context >= 0, a, -1)
                return kernels.repeat_lengths(xp, a, node.size)
            case "flip":
                return xp.copy(lib.flip(a, (1,)))
            case "head":
                return xp.copy(a[:, : node.size])
        assert op == "index"
        return xp.take(a, lib.clip(operands[1], 0, a.shape[1] - 1))

    def _input(self, index: int, node: Node) -> Array:
        inputs, offset = self._inputs, self.analysis.offsets[index]
        match node.op:
            case "logits":
                return self._logits
            case "raw" | "context" | "length":
                return getattr(inputs, node.op)
            case "last":
                return inputs.context[:, -node.size :]
            case "state":
                return inputs.states[:, offset : offset + 1]
            case "follower":
                return inputs.followers[offset]
            case "seed":
                return self._seeds
            case "sampled":
                return self._sampled
        if index not in self._constants:
            self._constants[index] = self._constant(node, offset)
        return self._constants[index]

    def _constant(self, node: Node, offset: int) -> Array:
        xp, size = self._xp, self._vocab_size
        match node.op:
            case "floats" | "ints":
                values = self._floats if node.op == "floats" else self._ints
                return values[:, offset : offset + max(1, node.size)]
            case "set":
                width = mask_bytes(size)
                return kernels.unpack(xp, self._sets[:, offset * width :][:, :width], size)
            case "ids":
                return xp.lib.broadcast_to(xp.arange(size), (self._rows, size))
        assert node.op == "banned"
        return xp.load(np.full((self._rows, 1), -math.inf, np.float32))

    def _spare(self, index: int, args: tuple[int, ...]) -> Array:
        """An operand that nothing else needs, to hold the result: new memory is slow to get."""
        types = self.analysis.types
        spent = (arg for arg in args if types[arg] == types[index] and self._is_spent(index, arg))
        return next((self._values[arg] for arg in spent), None)

    def _is_spent(self, index: int, arg: int) -> bool:
        """Whether node `index` may write over its operand. Inputs belong to the caller."""
        analysis, operand = self.analysis, self.formula.nodes[arg]
        is_logits = operand.op == "logits" and analysis.keeps_bans and not analysis.late[index]
        return analysis.last_use[arg] == index and (bool(operand.args) or is_logits)

    def _is_context(self, index: int) -> bool:
        return self.analysis.types[index].length == CONTEXT

    def _load(self, rows: list[bytes], dtype: type) -> Array:
        if not rows[0]:
            return None
        return self._xp.load(np.frombuffer(bytearray().join(rows), dtype).reshape(len(rows), -1))

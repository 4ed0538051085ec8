"""The closed set of operations, and the type that each gives.

The guest applies these rules as a formula is written, so that an error names its line. The host
applies them again, because it does not trust the guest. Operands never convert by themselves.
"""

from typing import Literal, NamedTuple

Dtype = Literal["bool", "int", "float"]

SCALAR = 0
CONTEXT = -1  # one element for each token so far
MAX_REPEAT = 255
MAX_WINDOW = 1 << 16  # the most tokens that `context()[-k:]` takes
MAX_LIST = 1 << 16  # numbers in a list, unless the vocabulary is larger


class Type(NamedTuple):
    dtype: Dtype
    length: int  # a row of logits has the vocabulary's

    def __str__(self) -> str:
        if self.length == SCALAR:
            return f"one {self.dtype}"
        if self.length == CONTEXT:
            return f"one {self.dtype} for each token of the context"
        return f"{self.length} {self.dtype}s"


_NUMBERS, _FLOAT, _INT, _BOOL = ("int", "float"), ("float",), ("int",), ("bool",)
_ANY = ("bool", "int", "float")

# The number of operands, the dtypes that they may share, and the result's if it is another.
ELEMENTWISE: dict[str, tuple[int, tuple[str, ...], Dtype | None]] = {
    **dict.fromkeys(("add", "sub", "mul", "minimum", "maximum"), (2, _NUMBERS, None)),
    **dict.fromkeys(("div", "pow"), (2, _FLOAT, None)),
    **dict.fromkeys(("mod", "mix"), (2, _INT, None)),
    **dict.fromkeys(("lt", "le"), (2, _NUMBERS, "bool")),
    **dict.fromkeys(("eq", "ne"), (2, _ANY, "bool")),
    **dict.fromkeys(("and", "or", "xor"), (2, _BOOL, None)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS, None)),
    **dict.fromkeys(("exp", "log", "sqrt", "tanh"), (1, _FLOAT, None)),
    "not": (1, _BOOL, None),
    "float": (1, ("bool", "int"), "float"),
    "int": (1, ("bool", "float"), "int"),
    "unit": (1, _INT, "float"),  # a hash, as a number in [0, 1)
}
REDUCTIONS = frozenset({"max", "min", "sum", "mean", "std", "logsumexp", "entropy"})
SCANS = frozenset({"softmax", "log_softmax", "cumsum", "cumprod"})
SCATTERS = frozenset({"scatter_sum", "scatter_prod", "scatter_amin", "scatter_amax"})


def type_of(op: str, operands: list[Type], size: int, vocab_size: int) -> Type:
    """The type of an operation's result. `size` is the operation's one fixed parameter."""
    if not operands:
        return _input_type(op, size, vocab_size)
    first = operands[0]
    match op, operands:
        case _ if op in ELEMENTWISE and len(operands) == ELEMENTWISE[op][0]:
            _, dtypes, result = ELEMENTWISE[op]
            if first.dtype in dtypes and all(t.dtype == first.dtype for t in operands):
                return Type(result or first.dtype, _broadcast(operands))
        case "where", [("bool", _), a, b] if a.dtype == b.dtype:
            return Type(a.dtype, _broadcast(operands))
        case _, [("float", length)] if op in REDUCTIONS and length != SCALAR:
            return Type("float", SCALAR)
        case _, [("float", length)] if op in SCANS and length != SCALAR:
            return first
        case "argmax", [("float", length)] if length > 0:
            return Type("int", SCALAR)
        case "argsort", [("float", length)] if length > 0:
            return Type("int", length)
        case "argtopk", [("float", length)] if length > 0:
            return Type("int", _within("k", size, length))
        case "repeats", [("int", length)] if length != SCALAR:
            _within("limit", size, MAX_REPEAT)
            return first
        case "flip", [(_, length)] if length > 0:
            return first
        case "head", [(dtype, length)] if length > 0:
            return Type(dtype, _within("a slice's length", size, length))
        case "index", [(dtype, length), ("int", count)] if length > 0:
            return Type(dtype, count)
        case _, [("float", length), ("int", count), ("float", given)] if op in SCATTERS:
            if length > 0 and given in (count, SCALAR):
                return first
    raise TypeError(f"{op} cannot take {' and '.join(map(str, operands))}")


def _input_type(op: str, size: int, vocab_size: int) -> Type:
    match op:
        case "logits" | "raw" | "follower":
            return Type("float", vocab_size)
        case "ids":
            return Type("int", vocab_size)
        case "set":
            return Type("bool", vocab_size)
        case "state" | "banned":
            return Type("float", SCALAR)
        case "seed" | "length" | "sampled":
            return Type("int", SCALAR)
        case "floats" | "ints":
            length = size and _within("a list's length", size, max(vocab_size, MAX_LIST))
            return Type("float" if op == "floats" else "int", length)
        case "context":
            return Type("int", CONTEXT)
        case "last":
            return Type("int", _within("a window of the context", size, MAX_WINDOW))
    raise TypeError(f"there is no input named {op!r}")


def _broadcast(operands: list[Type]) -> int:
    lengths = {t.length for t in operands} - {SCALAR}
    if len(lengths) > 1:
        raise TypeError(f"lengths differ: {' and '.join(map(str, operands))}")
    return lengths.pop() if lengths else SCALAR


def _within(name: str, value: int, most: int) -> int:
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
    return value

"""Formulas as a controller writes them: symbols with torch's operators and method names."""

import hashlib
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, runtime_checkable

from vllm_aici.logits.operations import CONTEXT, SCALAR, SCATTERS, Dtype, Type, type_of

_RANK = {"bool": 0, "int": 1, "float": 2}


@runtime_checkable
class Bits(Protocol):
    """A `TokenSet`."""

    bits: bytearray


Operand: TypeAlias = "Expr | float | Bits | Sequence[float]"


class Ranked(NamedTuple):
    values: "Expr"
    indices: "Expr"


def _binary(op: str, least: Dtype = "int", swap: bool = False) -> Callable[..., "Expr"]:
    def method(self: "Expr", other: Operand) -> "Expr":
        a, b = _alike(self, other, self, least)
        return b._apply(op, a) if swap else a._apply(op, b)

    return method


def _on_floats(op: str) -> Callable[..., "Expr"]:
    def method(self: "Expr", dim: int = -1) -> "Expr":
        _check_dim(dim)
        return self._as("float")._apply(op)

    return method


class Expr:
    """A number, or a row of them, that will be known when a token is sampled."""

    __slots__ = ("args", "op", "size", "type", "value", "vocab_size")

    def __init__(
        self,
        op: str,
        vocab_size: int,
        args: tuple["Expr", ...] = (),
        size: int = 0,
        value: Any = None,
    ) -> None:
        """`value` is for an input that brings one, such as a constant."""
        self.type: Type = type_of(op, [arg.type for arg in args], size, vocab_size)
        self.op, self.vocab_size, self.args = op, vocab_size, args
        self.size, self.value = size, value

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula has no value yet: use where(), &, | and ~ for conditions")

    def __iter__(self) -> NoReturn:
        raise TypeError("a formula has no elements yet: use its methods, such as sum()")

    __add__ = __radd__ = add = _binary("add")
    __mul__ = __rmul__ = mul = _binary("mul")
    __sub__ = sub = _binary("sub")
    __rsub__ = _binary("sub", swap=True)
    __truediv__ = div = _binary("div", "float")
    __rtruediv__ = _binary("div", "float", swap=True)
    __pow__ = pow = _binary("pow", "float")
    __rpow__ = _binary("pow", "float", swap=True)
    __mod__ = remainder = _binary("mod")
    __lt__ = lt = _binary("lt")
    __le__ = le = _binary("le")
    __gt__ = gt = _binary("lt", swap=True)
    __ge__ = ge = _binary("le", swap=True)
    __eq__ = eq = _binary("eq", "bool")  # type: ignore[assignment]
    __ne__ = ne = _binary("ne", "bool")  # type: ignore[assignment]
    __and__ = __rand__ = logical_and = _binary("and", "bool")
    __or__ = __ror__ = logical_or = _binary("or", "bool")
    __xor__ = __rxor__ = logical_xor = _binary("xor", "bool")
    minimum = _binary("minimum")
    maximum = _binary("maximum")

    exp, log, sqrt, tanh = map(_on_floats, ("exp", "log", "sqrt", "tanh"))
    max, min, sum, mean, std = map(_on_floats, ("max", "min", "sum", "mean", "std"))
    logsumexp, entropy, argmax = map(_on_floats, ("logsumexp", "entropy", "argmax"))
    softmax, log_softmax = map(_on_floats, ("softmax", "log_softmax"))
    cumsum, cumprod = map(_on_floats, ("cumsum", "cumprod"))

    def neg(self) -> "Expr":
        return self._as("int")._apply("neg")

    def abs(self) -> "Expr":
        return self._as("int")._apply("abs")

    def logical_not(self) -> "Expr":
        return self._apply("not")

    __neg__, __abs__, __invert__ = neg, abs, logical_not

    def clamp(self, min: "Operand | None" = None, max: "Operand | None" = None) -> "Expr":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def masked_fill(self, mask: Operand, value: Operand) -> "Expr":
        return where(mask, value, self, self)

    def any(self) -> "Expr":
        return (self != 0).sum() > 0

    def all(self) -> "Expr":
        return (self == 0).sum() == 0

    def topk(self, k: int) -> Ranked:
        """The `k` largest, the largest first."""
        indices = self._as("float")._apply("argtopk", size=_whole("k", k))
        return Ranked(self[indices], indices)

    def sort(self, dim: int = -1, descending: bool = False) -> Ranked:
        indices = self.argsort(dim, descending)
        return Ranked(self[indices], indices)

    def argsort(self, dim: int = -1, descending: bool = False) -> "Expr":
        """Equal elements keep their order."""
        _check_dim(dim)
        return (-self if descending else self)._as("float")._apply("argsort")

    def flip(self, dim: int = -1) -> "Expr":
        _check_dim(dim)
        return self._apply("flip")

    def scatter_reduce(self, *args: Any, reduce: str | None = None) -> "Expr":
        """`scatter_reduce(index, src, reduce)`: fold `src[i]` into element `index[i]` of a copy.

        `reduce` is "sum", "prod", "amin" or "amax". An index that is out of range has no effect.
        """
        given: list[Any] = [*args] if reduce is None else [*args, reduce]
        if len(given) == 4:
            _check_dim(given.pop(0))  # as torch has it
        if len(given) != 3 or (op := f"scatter_{given[2]}") not in SCATTERS:
            raise TypeError('scatter_reduce takes index, src and "sum", "prod", "amin" or "amax"')
        index, source = symbol(given[0], self), symbol(given[1], self, "float")
        return self._as("float")._apply(op, index, source._as("float"))

    def repeat_lengths(self, limit: int) -> "Expr":
        """For each token of `context()`, or of its end, how many before it equal the last ones.

        That is the length of the repeat which the token would extend if it came next.
        """
        return self._apply("repeats", size=_whole("limit", limit))

    def __getitem__(self, index: "Operand | slice") -> "Expr":
        if self.type.length == CONTEXT:
            return self._from_the_end(index)
        if isinstance(index, slice):
            return self._slice(index)
        if isinstance(index, int):
            if not -self.type.length <= index < self.type.length:
                raise IndexError(f"{self.type} have no element {index}")
            index %= self.type.length
        return self._apply("index", symbol(index, self))

    def _slice(self, index: slice) -> "Expr":
        start, stop, step = index.indices(self.type.length)
        if step != 1:
            raise ValueError("a slice cannot have a step; flip() reverses a row")
        head = self._apply("head", size=stop)
        return head.flip()._apply("head", size=stop - start).flip() if start else head

    def _from_the_end(self, index: "Operand | slice") -> "Expr":
        start = index.start if isinstance(index, slice) else index
        if self.op != "context" or not isinstance(start, int) or start >= 0:
            raise TypeError("index context() itself, and from its end, as in [-1] or [-8:]")
        return Expr("last", self.vocab_size, size=-start)[index]

    def _apply(self, op: str, *others: "Expr", size: int = 0) -> "Expr":
        return Expr(op, self.vocab_size, (self, *others), size)

    def _as(self, least: Dtype) -> "Expr":
        return self._apply(least) if _RANK[self.type.dtype] < _RANK[least] else self

    def long(self) -> "Expr":
        """Rounded towards zero."""
        return self if self.type.dtype == "int" else self._apply("int")

    def float(self) -> "Expr":
        return self._as("float")


def symbol(value: Operand, like: Expr, least: Dtype = "bool") -> Expr:
    """`value` as a formula. A plain number gets the dtype `least` at once, with no conversion."""
    vocab_size = like.vocab_size
    if isinstance(value, Expr):
        return value
    if isinstance(value, Bits):
        return Expr("set", vocab_size, value=bytes(value.bits))
    is_list = isinstance(value, list | tuple)
    numbers: Any = value if is_list else [value]
    if not numbers or not all(isinstance(number, int | float) for number in numbers):
        raise TypeError(f"a formula takes numbers, lists of them and TokenSets, not {value!r:.40}")
    if value == -math.inf:
        return Expr("banned", vocab_size)
    size = len(numbers) if is_list else SCALAR
    if least == "float" or any(isinstance(number, float) for number in numbers):
        return Expr("floats", vocab_size, size=size, value=array("f", numbers).tobytes())
    ints = Expr("ints", vocab_size, size=size, value=array("q", numbers).tobytes())
    return ints != 0 if least == "bool" and all(type(n) is bool for n in numbers) else ints


def where(condition: Operand, a: Operand, b: Operand, like: Expr) -> Expr:
    return symbol(condition, like)._apply("where", *_alike(a, b, like, "bool"))


def keyed_hash(key: bytes, values: Sequence[Operand], like: Expr) -> Expr:
    return uniform_from(symbol(key_number(key), like), values)


def key_number(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little", signed=True)


def uniform_from(seed: Expr, values: Sequence[Operand]) -> Expr:
    """A number in [0, 1) that is decided by some integers, and looks random."""
    for value in values:
        if (operand := symbol(value, seed)).type.dtype != "int":
            raise TypeError(f"only token ids and other ints can be hashed, not {operand.type}")
        seed = seed._apply("mix", operand)
    return seed._apply("unit")


def _alike(a: Operand, b: Operand, like: Expr, least: Dtype) -> tuple[Expr, Expr]:
    """Both as formulas of the wider of their dtypes."""

    def widest(*operands: Operand) -> Dtype:
        dtypes = [operand.type.dtype for operand in operands if isinstance(operand, Expr)]
        return max(least, *dtypes, "bool", key=_RANK.__getitem__)

    first, second = (symbol(operand, like, widest(a, b)) for operand in (a, b))
    dtype = widest(first, second)
    return first._as(dtype), second._as(dtype)


def _check_dim(dim: object) -> None:
    if dim not in (0, -1):
        raise ValueError(f"a formula is about one row, so dim is 0 or -1, not {dim!r}")


def _whole(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return value

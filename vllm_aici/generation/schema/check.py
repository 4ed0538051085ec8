"""Validating JSON while it is written, in the places where its grammar allows too much."""

import json
import re
from collections import Counter
from typing import Any

import jsonschema_rs

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.schema.branches import canonical
from vllm_aici.generation.schema.scanner import Container, Path, Scanner, Value, pointer, values
from vllm_aici.generation.schema.shapes import Shape

MAX_RETRIES_AT_A_PLACE = 32
MAX_RETRIES = 256
# After this many failures at one place the model is stuck. Each layout of a repeat is one failure.
_STUCK_ON_REPEATS, _STUCK_ON_OTHERS = 6, 2

# More members or items can mend these, so only the closing bracket is at fault.
_TOO_FEW = {"required", "contains", "minContains", "minProperties", "minItems"}
# At these failures there may be no valid item left, so the model must end the list if it can.
_LEAVES_OUT = range(12, 16)
_BLANK = re.compile(rb"\s*")
_NOT_BLANK = tuple(bytes([byte]) for byte in b'"[]{}-0123456789tfn')


def fault_in(
    value: Value, text: bytes | bytearray, reason: str, is_stuck: bool, start: int | None = None
) -> Fault:
    """Write `value` again, or what follows `start`.

    A fault rules out that text alone, and so loses no valid value. It reaches back to the comma
    before an item or a key, so that the model may leave that out instead. A model that `is_stuck`
    on one idea is made to begin the value in another way.
    """
    start = value.start if start is None else start
    # A number may be the beginning of a valid one.
    end = value.end + (value.is_bare and text[value.start] not in b"tfn")
    if is_stuck:
        return Fault(start + (text[start] in b'"[{'), end, reason, avoid=True)
    if text[start] in b"]}":
        return Fault(start, end, reason)
    if value.previous is None or start != value.start:
        # More whitespace would only lead to the same value again.
        return Fault(start, end, reason, ways=_NOT_BLANK)
    # The value before it must stay as it is. A model that indents puts whitespace before a bracket.
    closer = b"}" if value.is_key else b"]"
    indent = bytes(_BLANK.match(text, value.holder + 1)[0])  # type: ignore[index]
    ends = (indent[:length] + closer for length in range(len(indent) + 1))
    return Fault(value.previous, end, reason, ways=(b",", *ends))


class SchemaCheck:
    """A `Check`. Whatever else it does, it validates the whole document at the end."""

    def __init__(self, root: Shape, validator: jsonschema_rs.Validator, is_exact: bool) -> None:
        self._root = root
        self._validator = validator
        self._scanner = None if is_exact else Scanner()
        self._length = 0
        # The keys and the unique items, each with its `known_at`, in the order of the text.
        self._seen: dict[tuple[Path, Any], int] = {}
        self._retries: Counter[int] = Counter()  # by offset

    @property
    def pending_from(self) -> int:
        if (scanner := self._scanner) is None:
            return self._length
        shape: Shape | None = self._root if self._root.is_checked else None
        for container in scanner.open if shape else ():
            if container.path and shape:
                shape = shape.child(container.path[-1])
            if shape is None or not shape.is_checked:
                break
            if shape.is_loose:
                return container.previous or container.start
            if not container.is_object and _has_unique_items(shape):
                return _last_end(container)
        if scanner.open and scanner.open[-1].wants_key:
            return _last_end(scanner.open[-1])
        shape = self._shape_at(scanner.next_path()) if self._root.is_checked else None
        return held_from(scanner) if shape and shape.is_loose else self._length

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        self._length = len(text)
        for value in self._scanner.scan(text, final) if self._scanner else ():
            if not (value.is_key or self._root.is_checked):
                continue
            if fault := self._repeated(value, text) or self._invalid(value, text):
                return fault
        if final and not self._validator.is_valid(document := json.loads(text)):
            error = next(self._validator.iter_errors(document))
            raise RuntimeError(f"the finished JSON is not valid: {_describe(error, ())}")
        return None

    def rewind(self, length: int) -> None:
        self._length = length
        while self._seen and next(reversed(self._seen.values())) > length:
            self._seen.popitem()
        if self._scanner:
            self._scanner.rewind(length)

    def _shape_at(self, path: Path) -> Shape | None:
        """None if nothing there needs a check of its own."""
        shape: Shape | None = self._root
        for step in path:
            if shape is None or not shape.is_checked:
                return None
            shape = shape.child(step)
        return shape

    def _repeated(self, value: Value, text: bytes | bytearray) -> Fault | None:
        if not value.path:
            return None
        holder, step = value.path[:-1], value.path[-1]
        if value.is_key:
            identity, reason = step, f"the key {value.pointer} is written twice"
        elif isinstance(step, int) and _has_unique_items(self._shape_at(holder)):
            identity = canonical(json.loads(text[value.start : value.end]))
            reason = f"{value.pointer} fails 'uniqueItems': it repeats an earlier item"
        else:
            return None
        is_repeat = self._seen.setdefault((holder, identity), value.known_at) < value.known_at
        return self._fault(value, text, reason, _STUCK_ON_REPEATS) if is_repeat else None

    def _invalid(self, value: Value, text: bytes | bytearray) -> Fault | None:
        if value.is_key or not (shape := self._shape_at(value.path)) or not shape.is_loose:
            return None
        own = text[value.start : value.end]
        if shape.validator.is_valid(instance := json.loads(own)):
            return None
        error = next(shape.validator.iter_errors(instance))
        culprit = next(part for part in values(own) if part.pointer == pointer(error.instance_path))
        start = culprit.end - 1 if error.kind.name in _TOO_FEW else culprit.start
        reason = _describe(error, value.path)
        return self._fault(value, text, reason, _STUCK_ON_OTHERS, value.start + start)

    def _fault(
        self,
        value: Value,
        text: bytes | bytearray,
        reason: str,
        patience: int,
        start: int | None = None,
    ) -> Fault:
        earlier = self._retries[place := value.previous or value.start]
        if earlier == MAX_RETRIES_AT_A_PLACE or self._retries.total() == MAX_RETRIES:
            raise RuntimeError(f"no valid JSON after {self._retries.total()} retries: {reason}")
        self._retries[place] += 1
        if value.previous is not None and earlier in _LEAVES_OUT:
            return fault_in(value, text, reason, False)._replace(avoid=True)
        return fault_in(value, text, reason, earlier >= patience, start)


def held_from(scanner: Scanner) -> int:
    """Where a fault in the next value may start. In an array, that is before its comma."""
    return scanner.last_end if scanner.open and not scanner.open[-1].is_object else scanner.position


def _has_unique_items(shape: Shape | None) -> bool:
    parts = shape.parts(is_object=False) if shape else None
    return parts is not None and parts.are_unique


def _last_end(container: Container) -> int:
    """Before the comma, which is at fault if nothing can follow it."""
    return container.children[-1].end if container.children else container.start


def _describe(error: jsonschema_rs.ValidationError, path: Path) -> str:
    where = pointer([*path, *error.instance_path]) or "the document"
    return f"{where} fails {error.kind.name!r}: {error.message[:200]}"

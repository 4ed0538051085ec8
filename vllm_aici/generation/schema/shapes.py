"""What the grammar of a schema says of each value, and what it leaves to a check."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jsonschema_rs

from vllm_aici.generation.schema.dialects import Document, Schema


@dataclass
class Parts:
    """What one branch asks of the values in an object or an array."""

    named: dict[str | int, "Shape"] = field(default_factory=dict)  # by key or by index
    others: list["Shape"] = field(default_factory=list)  # any other value has one of these
    required: list[str | int] = field(default_factory=list)
    are_unique: bool = False
    # Once it has this many values, their number no longer bears on the grammar, until `most` nears.
    settled: int | None = None
    most: int | None = None


@dataclass(eq=False)
class Shape:
    """The values that fit all of `schemas`."""

    document: Document
    schemas: Sequence[Schema]
    rule: str
    objects: list[Parts] = field(default_factory=list)
    arrays: list[Parts] = field(default_factory=list)
    # For each open-ended string: its least and most characters, or `None` if more is asked.
    lengths: list[tuple[int, int | None] | None] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)  # the strings of its `enum` or `const`
    is_loose: bool = False  # the grammar allows more, and it shows only when the value closes
    is_checked: bool = False  # it is loose, or has something within that needs a check

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return self.document.validator({"allOf": [True, *self.schemas]})

    def parts(self, is_object: bool) -> Parts | None:
        """None where that depends on the branch."""
        branches = self.objects if is_object else self.arrays
        return branches[0] if len(branches) == 1 else None

    def child(self, step: str | int) -> "Shape | None":
        if (parts := self.parts(isinstance(step, str))) is None:
            return None
        return parts.named.get(step, parts.others[0] if len(parts.others) == 1 else None)


def mark_checks(shapes: Collection[Shape]) -> None:
    """A value whose shape depends on a branch is checked with the one around it."""
    holders = defaultdict(list)
    for shape in shapes:
        for branches in shape.objects, shape.arrays:
            for parts in branches:
                shape.is_loose |= parts.are_unique and len(branches) > 1
                shape.is_checked |= parts.are_unique
                for child in parts.named.values():
                    holders[child].append((shape, len(branches) > 1))
                for child in parts.others:
                    holders[child].append((shape, len(branches) > 1 or len(parts.others) > 1))
    checked = [shape for shape in shapes if shape.is_loose or shape.is_checked]
    seen = set(checked)
    for shape in checked:
        shape.is_checked = True
        for holder, is_uncertain in holders[shape]:
            holder.is_loose |= is_uncertain
            if holder not in seen:
                seen.add(holder)
                checked.append(holder)

"""The rules for the members of an object.

Required keys come in the order of `properties`, as they do in stock vLLM. Any other key may come,
once, as soon as the required ones before it are written. So one that was skipped can still follow.

A plain grammar would need a rule for each set of written keys. llguidance's rules can instead carry
a parameter of 64 bits. Ours counts the required keys so far, counts the others if their number is
bounded, and has a bit for each key that has no fixed place.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

MAX_COUNTED = 1000  # members. Each is one level deeper in llguidance's parser
MAX_UNORDERED = 24  # required keys that are not in `properties`. Any more are given an order
# Keys that have a bit. With both counters at their widest, this many are left.
MAX_MARKED = 40

_NEVER = "not(true)"


class Member(NamedTuple):
    rule: str  # for the key and its value
    is_required: bool
    is_ordered: bool  # it is in `properties`


@dataclass
class Members:
    """One or more members, and the closing brace."""

    comma: str  # the terminal between two of them
    closer: str  # and the one after the last
    named: list[Member]
    free: str  # the rule for one member with any other key
    least: int  # of the members that are not required
    most: int | None
    decoy: str | None  # the rule for a decoy key, if it may have one

    def names(self) -> list[str]:
        rules = [*(member.rule for member in self.named), self.free]
        return [self.comma, self.closer, *rules] + ([self.decoy] if self.decoy else [])

    def can_be(self, productive: Set[str]) -> bool:
        """Whether some text matches, if some does for each of the `productive` rules."""
        if any(member.is_required and member.rule not in productive for member in self.named):
            return False
        possible = [member.is_required for member in self.named if member.rule in productive]
        if any(possible) and not self.least:
            return True
        has_enough = self.free in productive or possible.count(False) >= max(1, self.least)
        return has_enough and self.most != 0

    def lark(self, name: str, usable: Set[str]) -> Iterator[str]:
        """The lines that define `name`, and rules of its own that begin with that name."""
        named = [member for member in self.named if member.rule in usable]
        free = self.free if self.free in usable else None
        comma, closer = self.comma, self.closer
        is_counted = self.least or self.most is not None
        if is_counted or not all(m.is_required and m.is_ordered for m in named):
            has_decoy = self.decoy in usable and not free and not self.least
            yield from self._with_parameter(name, named, free, has_decoy)
        elif named:
            rest = f" ({comma} {free})*" if free else ""
            yield f"{name}: {f' {comma} '.join(member.rule for member in named)}{rest} {closer}"
        else:
            yield f"{name}: {free} ({comma} {free})* {closer}"

    def _with_parameter(
        self, name: str, named: list[Member], free: str | None, has_decoy: bool
    ) -> Iterator[str]:
        comma, closer = self.comma, self.closer
        ordered = sum(member.is_required and member.is_ordered for member in named)
        limit = self.least if self.most is None else self.most
        # The parameter's fields: ordered keys so far, other members before the latest, and bits.
        turn = f"[0:{(first := max(1, ordered.bit_length()))}]"
        count = f"[{first}:{(first := first + max(1, limit.bit_length()))}]"
        needed = [m for m in named if m.is_required and not m.is_ordered]
        optional = [m for m in named if not m.is_required]
        bits = {m: first + n for n, m in enumerate([*needed, *optional][:MAX_MARKED])}
        in_turn = f"eq({turn}, {ordered})"
        is_done = _all(in_turn, _are_set([bits[m] for m in needed]))
        # Keys without a bit are always left, and a check keeps them from repeating.
        is_left = "true"
        if all(member in bits for member in optional):
            is_left = f"not({_are_set([bits[m] for m in optional])})"

        def has_room(written: int) -> str:
            return "true" if self.most is None else f"lt({count}, {max(0, self.most - written)})"

        keys, before = [], 0
        for member in named:
            if member.is_required and member.is_ordered:
                keys.append((f"{member.rule} {name}a::incr({turn})", f"eq({turn}, {before})"))
                before += 1
                continue
            after = name + ("a" if member.is_required else "e")
            bit = bits.get(member)
            condition = _all(
                f"ge({turn}, {before})",
                "true" if bit is None else f"bit_clear({bit})",
                "true" if member.is_required else has_room(0),
            )
            parameter = "_" if bit is None else f"set_bit({bit})"
            keys.append((f"{member.rule} {after}::{parameter}", condition))

        anything = [(f"{name}k::_", "true")]
        if free and limit:
            anything.append((f"{free} {name}e::_", _all(in_turn, f"lt({count}, {limit})")))
        if free and self.most is None:
            # A run of free members is left-recursive, so that a map of any size costs the same.
            yield f"{name}r: {free} ({comma} {free})*"
            anything.append((f"{name}r {name}f::_", _all(in_turn, f"ge({count}, {limit})")))

        def sequels(written: int) -> list[tuple[str, str]]:
            """What follows a member. `written` is 1 if that one is yet to be counted."""
            may_add = _all(has_room(written), "true" if free else is_left)
            following = f"{name}m::{f'incr({count})' if written and limit else '_'}"
            options = [
                (closer, _all(is_done, f"ge({count}, {max(0, self.least - written)})")),
                (f"{comma} {following}", f"or(not({is_done}), {may_add})"),
            ]
            if has_decoy and (named[-1] in bits or named[-1].is_required):
                is_last = "true" if named[-1].is_required else f"bit_set({bits[named[-1]]})"
                options.append((f"{comma} {self.decoy} {closer}", _all(is_done, is_last, may_add)))
            return options

        yield f"{name}: {name}m::0x0"
        for letter, options in {
            "m": anything,  # any member
            "k": keys,  # a named member
            "a": sequels(0),  # after a required member
            "e": sequels(1),  # after any other
            "f": [(closer, is_done), (f"{comma} {name}k::_", f"or(not({is_done}), {is_left})")],
        }.items():
            # llguidance fails in trying to inline a rule that has a parameter and one alternative.
            padded = [*options, *[(closer, _NEVER)] * (2 - len(options))]
            yield f"{name}{letter}::_: " + " | ".join(f"{body} %if {test}" for body, test in padded)


def _are_set(bits: list[int]) -> str:
    return f"is_ones([{bits[0]}:{bits[-1] + 1}])" if bits else "true"


def _all(*conditions: str) -> str:
    first, *others = [condition for condition in conditions if condition != "true"] or ["true"]
    return f"and({first}, {_all(*others)})" if others else first

"""A Lark grammar under construction, which leaves out the rules that can never finish."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from vllm_aici.generation.schema.dialects import bad_schema
from vllm_aici.generation.schema.members import Members


class Repeated(NamedTuple):
    name: str
    least: int = 0
    most: int | None = None


Alternative = list[str | Repeated]

MAX_RULES = 50_000

# No model writes this many items, and llguidance counts in 32 bits.
_MOST = 10**9


class Rules:
    def __init__(self) -> None:
        self._leaves: dict[str, str] = {}  # names by definition
        self._parts: dict[str, Sequence[str]] = {}  # for a terminal, the others that it names
        self._rules: dict[str, list[Alternative]] = {}
        self._objects: dict[str, Members] = {}

    def leaf(self, definition: str, is_rule: bool = False, parts: Sequence[str] = ()) -> str:
        """The name of a terminal, or of a rule that uses no other. It must match something."""
        kind = "leaf" if is_rule else "T"
        name = self._leaves.setdefault(definition, f"{kind}{len(self._leaves)}")
        self._parts[name] = parts
        return name

    def add(self, *alternatives: Alternative) -> str:
        if len(self._rules) == MAX_RULES:
            raise bad_schema(f"its grammar has more than the limit of {MAX_RULES} rules")
        name = f"r{len(self._rules)}"
        self._rules[name] = list(alternatives)
        return name

    def extend(self, name: str, *alternatives: Alternative) -> None:
        self._rules[name] += alternatives

    def add_members(self, members: Members) -> str:
        self._objects[name := self.add()] = members
        return name

    def productive(self) -> set[str]:
        """The names that some text matches."""
        found = set(self._leaves.values())
        queue = [(name, option) for name, options in self._rules.items() for option in options]
        # For each name, the alternatives that wait for it.
        blocked: defaultdict[str, list[tuple[str, Alternative]]] = defaultdict(list)
        waiting = dict(self._objects)
        while True:
            for name, option in queue:
                if name not in found:
                    if need := next((n for n in _needs(option) if n not in found), None):
                        blocked[need].append((name, option))
                    else:
                        found.add(name)
                        queue += blocked.pop(name, ())
            queue = [(name, []) for name, members in waiting.items() if members.can_be(found)]
            if not queue:
                return found
            for name, _ in queue:
                del waiting[name]

    def is_deeper_than(self, limit: int, start: str) -> bool:
        """Whether following each rule at its first mention nests that deep."""
        stack, seen = [iter([start])], set()
        while stack and len(stack) <= limit < len(self._rules):
            if (name := next(stack[-1], None)) is None:
                stack.pop()
            elif name in self._rules and name not in seen:
                seen.add(name)
                if members := self._objects.get(name):
                    stack += [iter(()), iter(()), iter(members.names())]  # it is three rules deep
                else:
                    stack.append(_name(symbol) for option in self._rules[name] for symbol in option)
        return len(stack) > limit

    def lark(self, start: str, usable: Set[str], respelled: Mapping[str, str]) -> str:
        """The grammar of the `usable` names. Terminals in `respelled` get those definitions."""
        definitions = {name: respelled.get(name, own) for own, name in self._leaves.items()}
        lines, reached, seen = [f"start: {start}"], [start], {start}
        for name in reached:
            if name in definitions:
                lines.append(f"{name}: {definitions[name]}")
                used = self._parts[name]
            elif members := self._objects.get(name):
                lines += members.lark(name, usable)
                used = members.names()
            else:
                options = [o for o in self._rules[name] if all(n in usable for n in _needs(o))]
                kept = [[s for s in option if _name(s) in usable] for option in options]
                lines.append(f"{name}: {' | '.join(' '.join(map(_spell, o)) for o in kept)}")
                used = [_name(symbol) for option in kept for symbol in option]
            fresh = [n for n in dict.fromkeys(used) if n in usable and n not in seen]
            reached += fresh
            seen.update(fresh)
        return "\n".join(lines)


def _name(symbol: str | Repeated) -> str:
    return symbol if isinstance(symbol, str) else symbol.name


def _needs(option: Alternative) -> Iterator[str]:
    return (_name(symbol) for symbol in option if isinstance(symbol, str) or symbol.least)


def _spell(symbol: str | Repeated) -> str:
    if isinstance(symbol, str):
        return symbol
    name, least, most = symbol
    if most is None or most > _MOST:
        return f"{name}{{{min(least, _MOST)},}}" if least else f"{name}*"
    return f"{name}{{{least},{most}}}" if most else ""

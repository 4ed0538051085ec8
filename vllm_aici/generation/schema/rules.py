"""A Lark grammar under construction, which leaves out the rules that can never finish."""

from collections import defaultdict
from typing import NamedTuple

from vllm_aici.generation.schema.dialects import bad_schema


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
        self._rules: dict[str, list[Alternative]] = {}

    def leaf(self, definition: str, is_rule: bool = False) -> str:
        """The name of a terminal, or of a rule that uses no other. It must match something."""
        kind = "leaf" if is_rule else "T"
        return self._leaves.setdefault(definition, f"{kind}{len(self._leaves)}")

    def add(self, *alternatives: Alternative) -> str:
        if len(self._rules) == MAX_RULES:
            raise bad_schema(f"its grammar has more than the limit of {MAX_RULES} rules")
        name = f"r{len(self._rules)}"
        self._rules[name] = list(alternatives)
        return name

    def extend(self, name: str, *alternatives: Alternative) -> None:
        self._rules[name] += alternatives

    def productive(self) -> set[str]:
        """The names that some text matches."""
        found = set(self._leaves.values())
        # For each name, the alternatives that wait for it.
        blocked: defaultdict[str, list[tuple[str, Alternative]]] = defaultdict(list)
        queue = [(name, option) for name, options in self._rules.items() for option in options]
        for name, option in queue:
            if name in found:
                continue
            for symbol in option:
                need = symbol if isinstance(symbol, str) else symbol.least and symbol.name
                if need and need not in found:
                    blocked[need].append((name, option))
                    break
            else:
                found.add(name)
                queue += blocked.pop(name, ())
        return found

    def is_deeper_than(self, limit: int, start: str) -> bool:
        """Whether following each rule at its first mention nests that deep."""
        stack, seen = [iter([start])], set()
        while stack and len(stack) <= limit < len(self._rules):
            if (name := next(stack[-1], None)) is None:
                stack.pop()
            elif name in self._rules and name not in seen:
                seen.add(name)
                symbols = (symbol for option in self._rules[name] for symbol in option)
                stack.append(s if isinstance(s, str) else s.name for s in symbols)
        return len(stack) > limit

    def lark(self, start: str, productive: set[str]) -> str:
        definitions = {name: definition for definition, name in self._leaves.items()}
        lines, reached, seen = [f"start: {start}"], [start], {start}
        for name in reached:
            if name in definitions:
                lines.append(f"{name}: {definitions[name]}")
                continue
            options = []
            for option in self._rules[name]:
                used, words = [], []
                for symbol in option:
                    other = symbol if isinstance(symbol, str) else symbol.name
                    if other in productive:
                        used.append(other)
                        words.append(symbol if isinstance(symbol, str) else _spell(symbol))
                    elif isinstance(symbol, str) or symbol.least:
                        break
                else:
                    options.append(" ".join(words))
                    reached += [other for other in dict.fromkeys(used) if other not in seen]
                    seen.update(used)
            lines.append(f"{name}: {' | '.join(options)}")
        return "\n".join(lines)


def _spell(symbol: Repeated) -> str:
    name, least, most = symbol
    if most is None or most > _MOST:
        return f"{name}{{{min(least, _MOST)},}}" if least else f"{name}*"
    return f"{name}{{{least},{most}}}" if most else ""

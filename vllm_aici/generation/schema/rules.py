"""A Lark grammar under construction, which leaves out the rules that can never finish."""

from collections import defaultdict
from typing import NamedTuple


class Repeated(NamedTuple):
    name: str
    least: int = 0
    most: int | None = None


Alternative = list[str | Repeated]

# No model writes this many items, and llguidance counts in 32 bits.
_MOST = 10**9


class Rules:
    def __init__(self) -> None:
        self._leaves: dict[str, str] = {}  # names by definition
        self._rules: dict[str, list[Alternative]] = {}

    def __len__(self) -> int:
        return len(self._rules)

    def leaf(self, definition: str, is_rule: bool = False) -> str:
        """The name of a terminal, or of a rule that uses no other. It must match something."""
        kind = "leaf" if is_rule else "T"
        return self._leaves.setdefault(definition, f"{kind}{len(self._leaves)}")

    def add(self, *alternatives: Alternative) -> str:
        name = f"r{len(self._rules)}"
        self._rules[name] = list(alternatives)
        return name

    def extend(self, name: str, *alternatives: Alternative) -> None:
        self._rules[name] += alternatives

    def productive(self) -> set[str]:
        """The names that some text matches."""
        missing: list[tuple[str, set[str]]] = []
        waiting = defaultdict(list)
        for name, alternatives in self._rules.items():
            for alternative in alternatives:
                missing.append((name, _needs(alternative)))
                for need in missing[-1][1]:
                    waiting[need].append(missing[-1])
        found = {*self._leaves.values(), *(name for name, needs in missing if not needs)}
        news = list(found)
        for known in news:
            for name, needs in waiting[known]:
                needs.discard(known)
                if not needs and name not in found:
                    found.add(name)
                    news.append(name)
        return found

    def lark(self, start: str, productive: set[str]) -> str:
        definitions = {name: definition for definition, name in self._leaves.items()}
        lines, reached, seen = [f"start: {start}"], [start], {start}
        for name in reached:
            if name in definitions:
                lines.append(f"{name}: {definitions[name]}")
                continue
            kept = [
                [symbol for symbol in alternative if _name(symbol) in productive]
                for alternative in self._rules[name]
                if _needs(alternative) <= productive
            ]
            lines.append(f"{name}: " + " | ".join(" ".join(map(_spell, a)) or '""' for a in kept))
            used = dict.fromkeys(_name(symbol) for alternative in kept for symbol in alternative)
            reached += [other for other in used if other not in seen]
            seen.update(used)
        return "\n".join(lines)


def _needs(alternative: Alternative) -> set[str]:
    return {_name(symbol) for symbol in alternative if isinstance(symbol, str) or symbol.least}


def _name(symbol: str | Repeated) -> str:
    return symbol if isinstance(symbol, str) else symbol.name


def _spell(symbol: str | Repeated) -> str:
    if isinstance(symbol, str):
        return symbol
    name, least, most = symbol
    if most is None or most > _MOST:
        return f"{name}{{{min(least, _MOST)},}}" if least else f"{name}*"
    return f"{name}{{{least},{most}}}" if most else ""

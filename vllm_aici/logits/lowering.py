"""Turns formulas into the program that a guest sends, with their constants set apart."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_aici.logits.analysis import check_total
from vllm_aici.logits.expression import Expr
from vllm_aici.protocol import MAX_NODES, Formula, LogitProgram, Node


@dataclass
class Variable:
    """The value of a "state" input."""

    key: int
    initial: float
    update: Expr | None = None


def lower(output: Expr, observed: Mapping[str, Expr], line: str) -> LogitProgram:
    graph = _Graph()
    result = graph.add(output)
    seen = tuple(graph.add(value) for value in observed.values())
    updates = []
    for state in graph.inputs["state"]:  # an update may add to the list
        updates.append(graph.add(state if state.value.update is None else state.value.update))

    def values(op: str) -> list[Any]:
        return [expr.value for expr in graph.inputs[op]]

    return LogitProgram(
        Formula(tuple(graph.nodes), result, seen, tuple(updates)),
        floats=b"".join(values("floats")),
        ints=b"".join(values("ints")),
        sets=b"".join(values("set")),
        states=tuple((variable.key, variable.initial) for variable in values("state")),
        followers=tuple(values("follower")),
        names=tuple(observed),
        line=line[-200:],
    )


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: defaultdict[str, list[Expr]] = defaultdict(list)
        self._by_id: dict[int, int] = {}
        self._by_content: dict[Hashable, int] = {}

    def add(self, expr: Expr, depth: int = 1) -> int:
        if (known := self._by_id.get(id(expr))) is not None:
            return known
        check_total("operations", depth, MAX_NODES)
        node = Node(expr.op, tuple([self.add(arg, depth + 1) for arg in expr.args]), expr.size)
        # Equal constants stay apart, or the shape of a formula would depend on their values.
        content = node, None if expr.value is None else id(expr)
        if content not in self._by_content:
            self._by_content[content] = len(self.nodes)
            self.nodes.append(node)
            self.inputs[expr.op].append(expr)
            check_total("operations", len(self.nodes), MAX_NODES)
        self._by_id[id(expr)] = self._by_content[content]
        return self._by_id[id(expr)]

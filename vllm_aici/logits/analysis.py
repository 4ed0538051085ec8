"""Checks a program that came from a guest, and works out what evaluating it needs and costs."""

import functools
from collections import Counter
from dataclasses import dataclass

from vllm_aici.logits.operations import CONTEXT, SCALAR, Type, type_of
from vllm_aici.protocol import MAX_NODES, Formula, LogitProgram, Sampling, mask_bytes

MAX_STATES = 16
MAX_FOLLOWERS = 4

# Inputs that take the next of their program's values, in order.
_LISTED = "floats", "ints", "set", "state", "follower"
_ITEM_BYTES = {"bool": 1, "int": 8, "float": 4}
# Temporary memory, in multiples of an operation's largest operand or result.
_SCRATCH = {"argsort": 3, "mix": 2, "context": 3, "last": 3, "entropy": 3, "set": 3}
_PASSES = {"argsort": 8, "argtopk": 8, "mix": 4}
# An operation writes memory that a later one uses again, so a row may write more than it holds.
_WORK_PER_BYTE_HELD = 8


@dataclass(frozen=True)
class Analysis:
    types: list[Type]
    offsets: list[int]  # for a listed input, where its values begin
    counts: Counter[str]  # how many values of each listed kind the program must bring
    late: list[bool]  # it depends on the sampled token
    last_use: list[int]  # the node after which nothing reads it
    keeps_bans: bool  # whatever is -inf in the input is so in the output
    output_is_read_late: bool
    ops: frozenset[str]
    window: int  # how many of the last tokens it reads, if not the whole context
    fixed_bytes: int
    bytes_per_token: int

    @property
    def reads_context(self) -> bool:
        return "context" in self.ops


@functools.lru_cache(maxsize=1024)
def analyze(formula: Formula, vocab_size: int) -> Analysis:
    """Raise `TypeError` or `ValueError` unless `formula` is safe to evaluate."""
    nodes = formula.nodes
    types: list[Type] = []
    late: list[bool] = []
    offsets, counts = [], Counter[str]()
    for index, node in enumerate(nodes):
        if any(arg >= index for arg in node.args):
            raise ValueError("an operation reads one that comes after it")
        types.append(type_of(node.op, [types[arg] for arg in node.args], node.size, vocab_size))
        late.append(node.op == "sampled" or any(late[arg] for arg in node.args))
        offsets.append(counts[node.op])
        if node.op in _LISTED:
            counts[node.op] += max(1, node.size) if node.op in ("floats", "ints") else 1

    if sum(node.op == "logits" for node in nodes) > 1:
        raise ValueError("the logits are read twice")  # the evaluator writes over them
    scalars = (*formula.observed, *formula.updates)
    if max(formula.output, *scalars, 0) >= len(nodes):
        raise ValueError("a result is not among the operations")
    if types[formula.output] != Type("float", vocab_size):
        raise TypeError(f"the logits must be {vocab_size} floats, not {types[formula.output]}")
    if late[formula.output]:
        raise ValueError("the logits cannot depend on the token that is sampled from them")
    if any(types[index] != Type("float", SCALAR) for index in scalars):
        raise TypeError("only single numbers can be observed or kept as state")
    if len(formula.updates) != counts["state"]:
        raise ValueError("each state needs one update")

    order = sorted(range(len(nodes)), key=late.__getitem__)
    last_use = list(range(len(nodes)))
    for index in order:
        for arg in nodes[index].args:
            last_use[arg] = index
    for index in formula.output, *scalars:
        last_use[index] = len(nodes)
    fixed, per_token = (
        _cost(formula, types, order, last_use, of_context) for of_context in (False, True)
    )
    return Analysis(
        types,
        offsets,
        counts,
        late,
        last_use,
        _keeps_bans(formula),
        any(late[i] and formula.output in node.args for i, node in enumerate(nodes)),
        frozenset(node.op for node in nodes),
        max((node.size for node in nodes if node.op == "last"), default=0),
        fixed,
        per_token,
    )


def check_programs(programs: tuple[LogitProgram, ...], vocab_size: int) -> None:
    """Raise `ValueError`, naming the line, unless the programs can be evaluated together."""
    nodes = states = followers = 0
    for program in programs:
        nodes += len(program.formula.nodes)
        states += len(program.states)
        followers += len(program.followers)
        try:
            check_total("operations", nodes, MAX_NODES)
            check_total("states", states, MAX_STATES)
            check_total("followers", followers, MAX_FOLLOWERS)
            _check_values(program, analyze(program.formula, vocab_size).counts, vocab_size)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{program.title}: {error}") from None


def check_total(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"the logit programs in force may have {most} {what} in all")


def row_cost(sampling: Sampling, vocab_size: int) -> tuple[int, int]:
    """The bytes that a row needs, and more for each token of context. They stand for time too."""
    analyses = [analyze(program.formula, vocab_size) for program in sampling.programs]
    float_rows = 2 + 4 * sampling.track + bool(sampling.drawn_at)
    fixed = float_rows * 4 * vocab_size + (6 * len(sampling.bias.ids) if sampling.bias else 0)
    return fixed + sum(a.fixed_bytes for a in analyses), sum(a.bytes_per_token for a in analyses)


def takes_drafts(sampling: Sampling) -> bool:
    """Whether a row can be evaluated before the token ahead of it is known to stand."""
    return not any(program.states or program.followers for program in sampling.programs)


def _check_values(program: LogitProgram, counts: Counter[str], vocab_size: int) -> None:
    given_and_needed = [
        (len(program.floats), 4 * counts["floats"]),
        (len(program.ints), 8 * counts["ints"]),
        (len(program.sets), mask_bytes(vocab_size) * counts["set"]),
        (len(program.states), counts["state"]),
        (len(program.followers), counts["follower"]),
        (len(program.names), len(program.formula.observed)),
    ]
    if any(given != needed for given, needed in given_and_needed):
        raise ValueError("its constants do not fit its formula")


def _cost(
    formula: Formula, types: list[Type], order: list[int], last_use: list[int], of_context: bool
) -> int:
    """Bytes for each token of the context, or else those that do not depend on its length."""
    sizes = [
        _ITEM_BYTES[t.dtype] * max(1, t.length) if (t.length == CONTEXT) == of_context else 0
        for t in types
    ]
    held = peak = work = constant = 0
    for index in order:
        node = formula.nodes[index]
        if node.op == "logits":
            continue  # `row_cost` counts it
        largest = max(sizes[i] for i in (index, *node.args))
        scratch = largest * _SCRATCH.get(node.op, 1)
        if node.op == "repeats":
            scratch += (2 * node.size + 32) * sizes[index] // _ITEM_BYTES["int"]
        if node.op in _LISTED:
            constant += sizes[index]
        held += sizes[index]
        peak = max(peak, held + scratch)
        work += scratch * _PASSES.get(node.op, 1)
        freed = {arg for arg in node.args if last_use[arg] == index}
        held -= sum(sizes[arg] for arg in freed if formula.nodes[arg].op != "logits")
    return max(peak + constant, work // _WORK_PER_BYTE_HELD)


def _keeps_bans(formula: Formula) -> bool:
    keeps: list[bool] = []
    reads_logits: list[bool] = []
    for node in formula.nodes:
        args = node.args
        match node.op:
            case "logits" | "banned":
                keeps.append(True)
            case "where":
                keeps.append(keeps[args[1]] and keeps[args[2]])
            case "add" | "sub":
                # Between two rows of logits, -inf can become NaN.
                keeps.append(keeps[args[0]] and not reads_logits[args[1]])
            case "scatter_amin":
                keeps.append(keeps[args[0]])
            case _:
                keeps.append(False)
        reads_logits.append(node.op in ("logits", "raw") or any(reads_logits[a] for a in args))
    return keeps[formula.output]

"""The scalar state of logit programs. It belongs to a position, so it follows every edit."""

from array import array
from typing import NamedTuple

from vllm_aici.protocol import Sampling


class States(NamedTuple):
    """The values once a sequence has `length` tokens. Forks share the chain of earlier ones."""

    length: int
    values: dict[int, float]  # by key
    earlier: "States | None"


def values_for(sampling: Sampling, states: States | None) -> tuple[float, ...]:
    """What the programs read, in float32, as an engine will report it."""
    known = states.values if states else {}
    values = [
        known.get(key, first) for program in sampling.programs for key, first in program.states
    ]
    return tuple(array("f", values))


def advanced(
    sampling: Sampling, states: States | None, length: int, values: tuple[float, ...]
) -> States:
    keys = (key for program in sampling.programs for key, _ in program.states)
    return States(length, dict(zip(keys, values, strict=True)), states)


def cut_to(states: States | None, length: int) -> States | None:
    while states and states.length > length:
        states = states.earlier
    return states

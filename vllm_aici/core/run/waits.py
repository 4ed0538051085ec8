"""Ends the waits of forks for each other, and runs that have used up their fuel."""

from collections.abc import Callable
from typing import Any

from vllm_aici import protocol as p
from vllm_aici.config import flag
from vllm_aici.core.run.state import RunState

Wait = p.WaitVars | p.WaitForks | p.Gather  # for another fork
Rest = Wait | p.Idle | p.Ask | p.Fork  # needs no forward pass
_WaitOrIdle = Wait | p.Idle


def wake(run: RunState, stepped: bool = False) -> None:
    """Enforce the fuel limit, and resume the sequences that can go on."""
    max_fuel = run.context.config.max_fuel
    if run.usage.cost > max_fuel:
        run.stop("aici-out-of-fuel", f"the run's cost passed {max_fuel} ({flag('max_fuel')})")
    elif 0 < (most := run.context.config.max_recomputed) < run.recomputed:
        limit = f"{most} positions again ({flag('max_recomputed')})"
        run.stop("aici-out-of-fuel", f"the run's edits computed more than {limit}")
    for sequence in run.live.values():
        if isinstance(sequence.call, _WaitOrIdle):
            _resume(run, stepped)
            return


def _resume(run: RunState, stepped: bool) -> None:
    live = list(run.live.values())
    gathered = {s.id: s.call.json for s in live if isinstance(s.call, p.Gather)}
    for sequence in live:
        match sequence.call:
            case p.WaitVars(names) if _strike_off(names, lambda name: name in run.variables):
                run.tell(sequence, p.Resumed())
            case p.WaitForks(ids) if _strike_off(ids, lambda i: i not in run.live):
                run.tell(sequence, p.Resumed())
            case p.Gather() if len(gathered) == len(live):
                run.tell(sequence, p.Gathered(gathered))
    if all(isinstance(s.call, Wait) for s in live):
        run.stop("deadlock", "every fork waits for another")
    # An idle step takes no forward pass, so it keeps the pace of the forks that do work.
    # Otherwise a loop that polls a variable would burn the run's fuel at once.
    elif stepped or all(isinstance(s.call, _WaitOrIdle) for s in live):
        for sequence in live:
            if isinstance(sequence.call, p.Idle):
                run.tell(sequence, p.Resumed())


def _strike_off(awaited: list[Any], has_come: Callable[[Any], bool]) -> bool:
    """Return whether all have come. The list shrinks, because every message leads here."""
    while awaited and has_come(awaited[-1]):
        awaited.pop()
    return not awaited

"""A guard is the callback of a `watch`, together with that watch's options."""

from abc import ABC, abstractmethod
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Literal

import pyaici.server as aici

Event = Literal["line", "thought", "call", "end"]
Verdict = aici.Hold | aici.Retry | aici.Replace | aici.Finish | None


class Guard(ABC):
    """One serves one reply. All but `name` are the arguments of `watch`."""

    name: str  # under which its repairs are counted
    on: tuple[Event, ...]
    every: int | None = None
    hold: bool | tuple[Event, ...] = True
    max_retries = 4

    @abstractmethod
    def __call__(self, reply: aici.Reply) -> Verdict: ...


async def run(*guards: Guard) -> str:
    """Like `rest`, under the guards. The result is `{"repairs": N}`, for all of them together."""
    repairs: Counter[Guard] = Counter()

    def report(guard: Guard, count: int) -> None:
        aici.count(guard.name, count - repairs[guard])
        repairs[guard] = count
        aici.set_result({"repairs": repairs.total()})

    aici.set_result({"repairs": 0})
    with ExitStack() as scopes:
        for guard in guards:
            scope = aici.watch(
                guard,
                on=guard.on,
                every=guard.every,
                hold=guard.hold,
                max_retries=guard.max_retries,
                on_repair=partial(report, guard),
            )
            scopes.enter_context(scope)
        return await aici.rest()

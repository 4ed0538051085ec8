"""Lets a crowd of drafting sequences spend the steps that they have gained on the other requests.

Under the asynchronous scheduler a crowd slows every step in two ways: its drafts add positions, and
the step waits for its masks. So where that matters its sequences take turns. One joins a step only
with its answer in, and the step has rather fewer positions than it would with no drafts.

Each kept draft token buys one step of sitting out. A sequence that has none left runs as usual, so
it never falls far behind a token a step.
"""

import math
from collections.abc import Iterable
from operator import attrgetter

from vllm_aici.backends.vllm.engine.decision import Action
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState

# Less than a plain request's one, since a drafting sequence takes more of the host's time.
_POSITIONS_EACH = 0.75
# How much longer a crowd's drafts may make the passes of requests that have none.
_SHARE_OF_A_PASS = 0.02
# With this many, the host's work on each sequence sets the pace, so they take turns in any case.
_THRONG = 128
# Sitting out comes before the first draft can pay for it.
STEPS_ON_CREDIT = 16


class Turns:
    def __init__(self) -> None:
        self.are_taken = False
        self.are_rationed = False
        self._positions = math.inf  # left for the crowd in the coming step
        self._count = 0

    def begin_step(self, crowd: int, has_others: bool, pass_positions: float) -> None:
        """`crowd` sequences draft, or it is 0 if they are too few to slow a step.

        `has_others`: there is a crowd, and requests with no drafts are beside it.
        A pass with no drafts takes as long as `pass_positions` positions.
        """
        self.are_rationed = has_others
        self.are_taken = self.are_rationed or crowd >= _THRONG
        ration = _POSITIONS_EACH * crowd + _SHARE_OF_A_PASS * pass_positions
        self._positions = ration if self.are_rationed else math.inf

    def can_wait(self, state: SequenceState) -> bool:
        has_steps = self.are_taken and state.steps_gained > -STEPS_ON_CREDIT
        return has_steps and not state.sequence.drafter.is_idle

    def in_order(self, states: Iterable[SequenceState]) -> Iterable[SequenceState]:
        return sorted(states, key=attrgetter("last_turn")) if self.are_rationed else states

    def must_pass(self, state: SequenceState) -> bool:
        return self._positions <= 0 and self.can_wait(state)

    def take(self, state: SequenceState, positions: int) -> None:
        self._positions -= positions
        self._count = state.last_turn = self._count + 1

    def end_step(self, states: Iterable[SequenceState]) -> None:
        for state in filter(self.can_wait, states if self.are_taken else ()):
            state.steps_gained -= state.action is Action.HOLD

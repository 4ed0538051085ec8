"""What to do with one sequence before a step. Nothing here knows vLLM, or changes anything.

A segment may sample ahead of its controller, on the guess that the mask stays as it is. A wrong
guess costs only work, so the rules below are about speed alone.
"""

from enum import Enum, auto
from typing import NamedTuple


class Phase(Enum):
    FINISHED = auto()
    SHARING = auto()  # its context is being computed once, for several sequences
    POSTPONED = auto()  # its latest token is delivered once the next pass has begun
    SAMPLING = auto()
    SAMPLING_BEFORE_EDIT = auto()  # the controller expects to edit once it has these tokens
    ANSWERING = auto()  # the controller owes an answer
    EDITING = auto()  # that answer is probably an edit
    PROBING = auto()  # it has asked for log probabilities
    RESTING = auto()  # it waits for another fork, for its client or for sandboxes


class Action(Enum):
    RUN = auto()  # its segment takes the step
    HOLD = auto()  # its segment, if it has one, sits the step out
    RESTART = auto()  # extend its segment to its tokens, or make a new one from them
    RETIRE = auto()  # end its segment, and keep the blocks in a pin
    PROBE = auto()
    CLOSE = auto()


class Progress(NamedTuple):
    """Of a segment that still continues its sequence. Both count the draws in flight as made."""

    room: int  # tokens until the sequence's limit
    wanted: int  # draws that the controller has asked for or, until it answers, that may go ahead


def decide(
    phase: Phase, progress: Progress | None, slow: bool, careful: bool, crowded: bool
) -> Action:
    """`slow`: the controller has lately been late. `careful`: a wasted pass costs more than a
    wait. `crowded`: other requests wait for a slot."""
    if phase is Phase.SAMPLING or phase is Phase.SAMPLING_BEFORE_EDIT:
        if progress is None:
            return Action.RESTART
        may_guess = phase is Phase.SAMPLING and not slow
        runs = progress.wanted > 0 or may_guess
    elif phase is Phase.ANSWERING or phase is Phase.EDITING:
        if progress is None or (slow and crowded):
            return Action.RETIRE
        runs = progress.wanted > 0 and phase is Phase.ANSWERING and not (slow or careful)
    else:
        return _ALWAYS[phase]
    return Action.RUN if runs and progress.room > 0 else Action.HOLD


_ALWAYS = {
    Phase.FINISHED: Action.CLOSE,
    Phase.SHARING: Action.HOLD,
    Phase.POSTPONED: Action.RUN,
    Phase.PROBING: Action.PROBE,
    # It would hold a slot and blocks, perhaps those needed by the fork that it waits for.
    Phase.RESTING: Action.RETIRE,
}

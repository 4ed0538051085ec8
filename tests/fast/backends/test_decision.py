import itertools

import pytest

from vllm_aici.backends.vllm.engine.decision import Action, Phase, Progress, decide

SEGMENTS = {
    "stale": None,
    "wanted": Progress(room=9, wanted=1),
    "served": Progress(room=9, wanted=0),
    "at-limit": Progress(room=0, wanted=1),
}
CONDITIONS = "slow", "careful", "crowded"
# A phase, its segment, the conditions that hold, and what is done.
TABLE = """
SAMPLING              stale     -                     RESTART
SAMPLING              stale     slow,careful,crowded  RESTART
SAMPLING              wanted    slow,careful,crowded  RUN
SAMPLING              served    -                     RUN
SAMPLING              served    careful,crowded       RUN
SAMPLING              served    slow                  HOLD
SAMPLING              at-limit  -                     HOLD
SAMPLING_BEFORE_EDIT  stale     -                     RESTART
SAMPLING_BEFORE_EDIT  wanted    slow                  RUN
SAMPLING_BEFORE_EDIT  served    -                     HOLD
ANSWERING             stale     -                     RETIRE
ANSWERING             wanted    -                     RUN
ANSWERING             wanted    crowded               RUN
ANSWERING             wanted    careful               HOLD
ANSWERING             wanted    slow                  HOLD
ANSWERING             wanted    slow,crowded          RETIRE
ANSWERING             served    -                     HOLD
ANSWERING             at-limit  -                     HOLD
EDITING               stale     -                     RETIRE
EDITING               wanted    -                     HOLD
EDITING               wanted    slow,crowded          RETIRE
POSTPONED             served    slow,careful          RUN
SHARING               stale     -                     HOLD
PROBING               wanted    -                     PROBE
RESTING               wanted    -                     RETIRE
FINISHED              wanted    -                     CLOSE
"""


@pytest.mark.parametrize("row", [" ".join(row.split()) for row in TABLE.strip().splitlines()])
def test_the_table(row):
    phase, segment, held, action = row.split()
    conditions = [name in held.split(",") for name in CONDITIONS]
    assert decide(Phase[phase], SEGMENTS[segment], *conditions) is Action[action]


def test_no_stale_or_full_segment_runs():
    for phase, segment, *conditions in itertools.product(
        set(Phase) - {Phase.POSTPONED}, ("stale", "at-limit"), *[(False, True)] * 3
    ):
        assert decide(phase, SEGMENTS[segment], *conditions) is not Action.RUN

"""A controller that never intervenes changes nothing, by the differential of `aici verify`."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from aici_bench import differential
from aici_bench.differential.answers import ask
from aici_bench.differential.corpus import IDLE_CONTROLLERS, Case, stack
from aici_bench.differential.judge import Judge
from aici_bench.live import Live
from tests.engine.serving import TIMEOUT_S
from tests.engine.stacks.asking import QUESTION, ban, program

TOLERANCE = 0.005
CAPITAL = Case("plain", QUESTION[0]["content"], {"max_tokens": 7})


@pytest.fixture
def live(server):
    with closing(Live(f"{server.url}#key={server.api_key}", TIMEOUT_S)) as live:
        yield live


def test_replies_are_stocks(live):
    cases = differential.cases([*IDLE_CONTROLLERS, {"model": "idle"}])
    findings = differential.run(live, cases, TOLERANCE)
    others = [f"{f.verdict}: {f.case}: {f.detail}" for f in findings if f.verdict != "same"]
    counts = Counter(finding.verdict for finding in findings)
    print(counts, *others, sep="\n\n")
    assert counts["same"] >= 200
    assert not counts["different"] and not counts["stock refuses it"]


@pytest.mark.parametrize("route", ["chat", "messages"])
def test_a_controller_that_intervenes_is_found_out(live, route):
    case = replace(CAPITAL, route=route, controlled=stack(ban("Paris")))
    answers = ask(live, case), ask(live, case, controlled=True)
    assert Judge(live, TOLERANCE).compare(case, *answers).verdict == "different"
    # Only a tolerance as large as the model's preference makes it a tie.
    assert Judge(live, 30).compare(case, *answers).verdict == "near tie"


def test_a_mask_that_removes_valid_text_is_found_out(live):
    fields = {"max_tokens": 6, "structured_outputs": {"choice": ["Paris", "Rome"]}}
    narrow = stack(program("await aici.gen_text(options=['Rome'])"))
    case = replace(CAPITAL, fields=fields, pattern="Paris|Rome", controlled=narrow)
    (finding,) = differential.run(live, [case], TOLERANCE)
    assert (finding.verdict, finding.detail) == ("different", "text 'Rome', not 'Paris'")

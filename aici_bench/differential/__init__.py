"""Does a controller that never intervenes leave the reply alone?

Each request goes to one server twice: as it is, and under such a controller.

    findings = run(live, cases(), tolerance=0.005)
    assert not [finding for finding in findings if finding.verdict == "different"]
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from aici_bench.differential.answers import ask
from aici_bench.differential.corpus import Case, cases
from aici_bench.differential.judge import Finding, Judge
from aici_bench.live import Live

__all__ = ["Case", "Finding", "cases", "run"]


def run(
    live: Live, requests: Sequence[Case], tolerance: float, concurrency: int = 48
) -> list[Finding]:
    """`tolerance` is what rounding may change in a log probability."""
    if live.has_drafter():
        # A drafter keeps the distribution, but not the token that a seed draws from it.
        requests = [case.first_token() if "seed" in case.fields else case for case in requests]
    judge = Judge(live, tolerance)

    def compare(case: Case) -> Finding:
        return judge.compare(case, ask(live, case), ask(live, case, controlled=True))

    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(compare, requests))

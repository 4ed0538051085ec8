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
    live: Live, requests: Sequence[Case], tolerance: float, concurrency: int = 64
) -> list[Finding]:
    """`tolerance` is what rounding may change in a log probability."""
    if live.has_drafter():
        # A drafter keeps the distribution, but not the token that a seed draws from it.
        requests = [case.first_token() if "seed" in case.fields else case for case in requests]
    judge = Judge(live, tolerance)

    def compare(case: Case) -> Finding:
        stock = ask(live, case)
        case = case.given("".join(choice.text for choice in stock.choices.values()))
        return judge.compare(case, stock, ask(live, case, controlled=True))

    # The longest go first, or they would be left to finish in a batch of their own.
    by_length = sorted(requests, key=lambda case: -case.fields["max_tokens"])
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(compare, by_length))

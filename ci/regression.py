"""The body of ci/regression. The samples are the ones in the playground's menu."""

import json
import sys
from pathlib import Path
from typing import Any

import pyaici
from vllm_aici.registry.names import controllers_in

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT / "vllm_aici/api/playground_static/library.json"


def check(client: pyaici.Client, name: str, sample: dict[str, Any] | None) -> str:
    """Return what the controller produced. Raises AiciError if it does not pass."""
    if sample is None:
        raise pyaici.AiciError(f"it has no sample argument in {SAMPLES.relative_to(ROOT)}")
    run = client.run(
        name,
        sample["argument"],
        prompt=sample["prompt"],
        max_tokens=sample["max_tokens"],
        temperature=0,
    )
    # These end a run with no error.
    if reasons := {fork.finish_reason for fork in run.forks} & {"deadlock", "aici-out-of-fuel"}:
        raise pyaici.AiciError(f"it ended with {reasons.pop()}")
    output = run.result or next((f.text for f in run.forks if f.finish_reason != "abort"), "")
    if not output:
        raise pyaici.AiciError("it gave neither text nor a result")
    return repr(output)[:100]


def main(url: str, *names: str) -> int:
    samples = json.loads(SAMPLES.read_bytes())
    names = names or tuple(name for name, _ in controllers_in(ROOT / "controllers"))
    failed = 0
    try:
        client = pyaici.Client(url)
    except ValueError as error:
        sys.exit(f"error: {error}")
    for name in names:
        try:
            print(f"ok    {name}: {check(client, name, samples.get(name))}", flush=True)
        except pyaici.AiciError as error:
            print(f"FAIL  {name}: {error}", flush=True)
            failed += 1
    print(f"{len(names) - failed} passed, {failed} failed")
    return 1 if failed or not names else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

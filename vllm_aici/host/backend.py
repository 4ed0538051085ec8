"""What the host needs from an engine.

A back end reads a `Sequence` and never changes one. `context` holds its tokens, `call` says what it
waits for, and `finish_reason` that its cache may go. All that the model finds returns as `Output`s.
"""

from array import array
from typing import NamedTuple, Protocol

from vllm_aici import protocol as p
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Draw, Sequence


class Failure(NamedTuple):
    """The back end cannot serve the sequence."""

    error: str


Result = list[Draw] | p.Scores | p.Likeliest | p.Refused | Failure


class Birth(NamedTuple):
    """New sequences. `context` is what they had in common with their parent."""

    run: Run
    parent: Sequence | None
    children: list[Sequence]
    context: "array[int]"


class Output(NamedTuple):
    run: Run
    sequence: Sequence
    result: Result
    drafts: tuple[int, ...] = ()  # the tokens that speculation will try after the draws


class Pass(NamedTuple):
    computed: dict[Run, int]  # KV positions, for each run that took part
    outputs: list[Output]


class Backend(Protocol):
    def add(self, birth: Birth) -> None:
        """Take on a run's first sequence, or the children of a fork."""

    def schedule(self) -> bool:
        """Bring the engine in line with its sequences. Return whether a pass has work to do."""


class Model(Backend, Protocol):
    """A back end that leaves the loop to the host. vLLM has its own, and calls in from there."""

    def step(self) -> Pass:
        """Make the forward pass that `schedule` has prepared."""

"""What a workload needs from an engine, so that it is written once for both back ends."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from vllm_aici.wire import Usage

# In `vllm_xargs`, for the simulated server alone.
GRAMMAR_BACKEND_KEY = "bench_grammar_backend"


class BenchError(Exception):
    """A request failed or timed out. It ends one workload, and the others go on."""


class Refused(BenchError):
    """The server answered with an error."""


@dataclass(frozen=True)
class Job:
    """One greedy request. A plain completion ignores EOS, and so does one under a stack."""

    prompt: str
    max_tokens: int
    salt: str | None = None  # only jobs with the same one share the prefix cache
    controller: str = ""
    controller_arg: str = ""
    controller_input: str = ""
    constraint: Mapping[str, Any] | None = None  # vLLM's `structured_outputs`
    grammar_backend: str = ""  # one of `Backend.grammar_backends`
    completion: bool = False  # a controller goes through /v1/completions, as its baselines do
    stream: bool = False  # for a plain request
    controllers: str = ""  # a stack as JSON, for /v1/completions
    chat: bool = False  # the prompt is a user's message, for /v1/chat/completions in its place
    tools: Sequence[Mapping[str, Any]] = ()  # of a chat
    prediction: str = ""  # of a chat's reply
    ngrams: bool = False  # for the simulated server that has vLLM's n-gram speculation
    beam_width: int = 0  # for vLLM's own beam search, on a live server


@dataclass(frozen=True)
class Reply:
    text: str
    usage: Usage = field(default_factory=Usage)  # zeros without a controller
    result: Any = None
    tokens: int = 0  # of a completion that is not streamed
    prompt_tokens: int = 0  # likewise
    forks: tuple[str, ...] = ()  # the text of each, from /v1/run


@dataclass(frozen=True)
class Batch:
    seconds: float
    replies: list[Reply]

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)


class Backend(Protocol):
    name: str
    grammar_backends: Sequence[str]

    def describe(self) -> dict[str, str]:
        """Versions and settings, for the report."""

    def is_fresh(self) -> bool:
        """Whether no controller has run since the engine started."""

    def run(self, jobs: Sequence[Job]) -> Batch:
        """Submit all the jobs at once, and wait for the last."""

    def sustain(self, jobs: Sequence[Job], seconds: float) -> list[Batch]:
        """For each job, a client sends it again and again, until the time is up."""

    def close(self) -> None: ...


def new_salt() -> str:
    """Keeps a trial from finding an earlier one's tokens in the prefix cache."""
    return uuid.uuid4().hex

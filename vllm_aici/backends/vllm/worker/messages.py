"""What the engine and the worker's hooks tell each other in a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput

from vllm_aici.protocol import Sampling


class Instruction(NamedTuple):
    """How to treat a request's logits, until the next one or until it is preempted."""

    sampling: Sampling
    seed: int = 0
    # vLLM divides by the temperature that the request was made with. This factor turns that into
    # the one in force, and 0 makes it greedy.
    sharpness: float = 1.0
    states: tuple[float, ...] = ()  # to begin with
    followers: tuple[str, ...] = ()


class Guess(NamedTuple):
    """The tokens that will probably stand from `position` on."""

    position: int
    tokens: list[int]


@dataclass
class StepInput(GrammarOutput):
    """vLLM hands this to every rank once the forward pass is under way."""

    instructed: list[str] = field(default_factory=list)  # the requests to treat in this step
    changes: dict[str, Instruction] = field(default_factory=dict)
    # For each request with a controller's draft, the mask after each token that may be kept.
    draft_masks: dict[str, list[bytes | None]] = field(default_factory=dict)
    guesses: dict[str, Guess] = field(default_factory=dict)  # for the server's drafter to propose


def drafts_of(step: SchedulerOutput) -> dict[str, list[int]]:
    """Controllers' drafts. Each takes the last of its request's positions in the step."""
    return getattr(step, "aici_drafts", {})


def set_drafts(step: SchedulerOutput, drafts: dict[str, list[int]]) -> None:
    step.aici_drafts = drafts


@dataclass(repr=False)
class Reload(NewRequestData):
    """A request that the runner knows, with more tokens."""

    awaits_token: bool = False  # the first that is not computed stands for the last that it sampled


class ReadoutKey(NamedTuple):
    """Names a tensor in `prompt_token_id_logprobs_dict`. vLLM copies it to the host unread."""

    request_ids: tuple[str, ...]
    num_rows: tuple[int, ...]  # of each: one, and one more for each draft token

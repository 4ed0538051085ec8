"""What a run asks to have done in the sandbox, and in the log."""

from dataclasses import dataclass
from typing import Literal

from vllm_aici import protocol as p
from vllm_aici.core.sequence import Sequence


@dataclass(slots=True)
class Tell:
    sequence: Sequence
    message: p.HostMessage


@dataclass(slots=True)
class Split:
    group: list[Sequence]  # the parent first


@dataclass(slots=True)
class End:
    sequence: Sequence


@dataclass(slots=True)
class TimeAsk:
    sequence: Sequence
    ask_id: int


@dataclass(slots=True)
class Restart:
    """Give this sequence a guest for the run's `spec`, which has changed."""

    sequence: Sequence


@dataclass(slots=True)
class TellOperator:
    """Log what a preset's entries keep from the client."""

    verb: Literal["prints", "warns", "failed"]
    text: str


Action = Tell | Split | End | TimeAsk | Restart | TellOperator

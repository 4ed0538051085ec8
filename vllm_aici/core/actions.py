"""What a run asks to have done in the sandbox."""

from dataclasses import dataclass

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


Action = Tell | Split | End | TimeAsk

"""A run's forks as training data: which tokens the model chose, and how likely each was."""

from dataclasses import dataclass, field
from typing import Any

from pyaici.results import Transcript
from vllm_aici import wire

_UNKNOWN = (
    "the probability of a sampled token is not known: rollouts cannot use top_p, top_k, min_p or "
    "beam search"
)


@dataclass
class Rollout:
    """One fork of one run. The four lists are equally long, and begin with the prompt."""

    input: int  # its place among the inputs
    sample: int  # which of that input's runs
    fork: int = 0
    token_ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)  # and not forced
    # These two are 0 for a token that was not sampled.
    logprobs: list[float] = field(default_factory=list)  # after masks, biases and temperature
    model_logprobs: list[float] = field(default_factory=list)  # before them
    text: str = ""
    finish_reason: str = "fail"
    result: Any = None  # the run's
    error: str = ""


class RolloutReader(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self._pieces: dict[int, list[wire.Piece]] = {}  # each fork's own
        self._origins: dict[int, tuple[int, int]] = {}  # its parent, and that one's pieces by then

    def add(self, event: wire.StreamEvent) -> None:
        super().add(event)
        for delta in event.forks if isinstance(event, wire.RunDelta) else ():
            self._pieces.setdefault(delta.index, []).extend(delta.pieces)
            if delta.parent is not None:
                self._origins[delta.index] = delta.parent, delta.parent_pieces or 0

    def rollout(self, fork: wire.ForkResult, input: int, sample: int) -> Rollout:
        pieces, index = self._pieces[fork.index], fork.index
        while index in self._origins:
            index, count = self._origins[index]
            pieces = self._pieces[index][:count] + pieces
        draws: list[wire.Piece | None] = []  # for each token after the prompt
        for piece in pieces:
            del draws[max(0, len(draws) - piece.backtrack) :]
            draws += [piece if piece.kind == "sampled" else None] * len(piece.token_ids)
        draws[:0] = [None] * (len(fork.token_ids) - len(draws))
        is_known = all(draw.drawn_logprob is not None for draw in draws if draw)
        return Rollout(
            input,
            sample,
            fork.index,
            fork.token_ids,
            [draw is not None for draw in draws],
            [(draw and draw.drawn_logprob) or 0.0 for draw in draws],
            [(draw and draw.logprob) or 0.0 for draw in draws],
            fork.text,
            fork.finish_reason,
            error=fork.error or ("" if is_known else _UNKNOWN),
        )

"""Answers a controller's `Sample`s with tokens that the model has already written.

That brings a new controller to the end of a reply that is partly sent, and it shows whether a
preset in shadow would have let a plain reply through.
"""

from vllm_aici import protocol as p
from vllm_aici.core.run import edits
from vllm_aici.core.run.state import RunState
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.logits.readouts import Readout


class Retelling:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # the prompt's too
        self.agreed = 0  # how many of them the sequence has

    @property
    def is_complete(self) -> bool:
        return self.agreed == len(self.tokens)

    def advance(self, run: RunState, sequence: Sequence) -> bool:
        """Answer as far as the guest has asked. Return false if it wants other tokens."""
        while True:
            end = min(len(sequence), len(self.tokens))
            if sequence.tokens(self.agreed, end) != self.tokens[self.agreed : end]:
                return False
            self.agreed = end
            if self.is_complete or not isinstance(sequence.call, p.Sample):
                return True
            token = self.tokens[end]
            if sequence.mask is not None and not p.allows(sequence.mask, token):
                return False
            # The probability is no longer known, so the token counts as certain.
            readout = Readout(p.Step(token, 0.0) if sequence.sampling.track else None)
            sequence.discard_draws()  # the engine's were made for another text
            sequence.ahead.append(Draw(token, sequence.mask, sequence.sampling, readout))
            edits.accept(run, sequence)
            if len(sequence) <= end:  # a splice took the token back
                return False

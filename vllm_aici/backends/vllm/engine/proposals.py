"""Controllers' guesses on a server that has a drafter of its own.

Where a guess is nearly sure, the worker proposes it in place of the drafter's tokens, and vLLM
verifies it as it would theirs. The worker does not say when it has, so we work that out to count.
"""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm_aici.backends.vllm.engine.segments import Segment
from vllm_aici.backends.vllm.engine.sequence_state import SequenceState
from vllm_aici.backends.vllm.worker.messages import Guess
from vllm_aici.core.context import Context
from vllm_aici.core.drafts.price import Price
from vllm_aici.core.drafts.sources import common_length
from vllm_aici.core.run import drafting
from vllm_aici.protocol import MAX_DRAFTS

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# Its positions are computed in any case, but a guess must beat a drafter that is right two times
# in three.
_PRICE = Price(least_chance=0.1, least_gain=3.0, most=MAX_DRAFTS)


class Proposals:
    def __init__(self, scheduler: "Scheduler", context: Context) -> None:
        config = scheduler.vllm_config.speculative_config
        # Otherwise vLLM would verify our tokens as if they came from the drafter's distribution.
        is_greedy = config is not None and config.draft_sample_method == "greedy"
        may_guess = is_greedy and not context.config.no_guessing
        self._width = scheduler.num_spec_tokens if may_guess else 0
        self._proposed: WeakKeyDictionary[Segment, list[int]] = WeakKeyDictionary()

    def guess(self, state: SequenceState) -> Guess | None:
        """For the step after the one that is about to sample."""
        sequence = state.sequence
        if not (self._width and state.current) or sequence.ahead:
            return None
        tokens = drafting.guess(state.run, sequence, _PRICE)
        return Guess(len(sequence.context), tokens) if tokens else None

    def on_output(self, state: SequenceState, tokens: list[int], guess: Guess | None) -> None:
        """The segment has taken a step's `tokens`, and that step was sent `guess`."""
        if (segment := state.segment) is None:
            return
        if proposed := self._proposed.pop(segment, None):
            kept = common_length(proposed, tokens[:-1])
            drafting.count(state.run, state.sequence, len(proposed), kept)
        if guess:
            drawn = list(segment._all_token_ids[guess.position :])
            if guess.tokens[: len(drawn)] == drawn:
                self._proposed[segment] = guess.tokens[len(drawn) :][: self._width]

"""The one linear reply that an OpenAI or offline caller gets from a run.

It is the lowest-numbered fork that was not cancelled. A token is released only when nothing can
take it back: its fork is the only candidate left, and its controller has settled it.
"""

from msgspec.structs import replace

from vllm_aici.core.restrictions import Restrictions
from vllm_aici.core.sequence import Sequence, Tokens
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import ReplyOptions, Splice, Step
from vllm_aici.vocabulary import Vocabulary

_Placed = list[tuple[int, int]]  # positions and tokens


class Reply:
    def __init__(self, prompt: Tokens, vocabulary: Vocabulary, options: ReplyOptions) -> None:
        self._options = options
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._released: int | None = None  # a position, once there is one
        self.steps: list[Step] = []  # of the tokens last released, if the request wants logprobs
        self.own: set[int] = set()  # which of those tokens a controller forced, by index
        self.predicted: set[int] = set()  # and which the request's prediction had
        # Forced tokens, which wait until the engine has put their steps in the sequence.
        self.unscored = range(0)

    @staticmethod
    def check(sequence: Sequence, splice: Splice) -> None:
        kept = len(sequence) - splice.backtrack
        if kept >= sequence.settled:
            return
        if sequence.settled > sequence.prompt_kept:
            raise ControllerError(
                "cannot backtrack into text that is already sent to the client: keep a Label at "
                "the point to return to, or call commit(keep=n)"
            )
        if not splice.heal:
            raise ControllerError(
                "cannot backtrack into the prompt on this endpoint, only on /v1/run. A Label made "
                "before the first await lies before the prompt: await GetPrompt() first"
            )

    def release(self, sequence: Sequence | None, restrictions: Restrictions | None) -> list[int]:
        self.steps, self.own, self.predicted, self.unscored = [], set(), set(), range(0)
        if sequence is None:
            return []
        start = sequence.prompt_kept if self._released is None else self._released
        end = sequence.settled if sequence.finish_reason is None else len(sequence)
        if restrictions:
            restrictions.check_reply(sequence, start, end)
        lists_steps = self._options.logprobs is not None
        if lists_steps and (gaps := [i for i in range(start, end) if i not in sequence.steps]):
            self.unscored, end = range(gaps[0], gaps[-1] + 1), gaps[0]
        if end <= start:
            return []
        placed: _Placed | None = list(enumerate(sequence.tokens(start, end), start))
        if self._released is None and sequence.prompt_kept < sequence.prompt_len:
            placed = self._after_prompt(sequence, end)
        if placed is None:
            return []
        self._released = end
        if not self._options.ignore_eos:
            # As in a plain request, the EOS that ends a reply is its last token.
            last = len(sequence) - 1 if sequence.finish_reason in ("aici-stop", "eos") else None
            eos_ids = self._vocabulary.eos_ids
            placed = [(at, token) for at, token in placed if token not in eos_ids or at == last]
        if lists_steps:
            steps, veiled = sequence.steps, sequence.veiled
            self.steps = [_as_listed(steps[at], token, at in veiled) for at, token in placed]
            for position in range(start, end):
                del sequence.steps[position]
        if sequence.own:
            self.own = _indices(placed, sequence.own)
        if sequence.predicted:
            self.predicted = _indices(placed, sequence.predicted)
        return [token for _, token in placed]

    def _after_prompt(self, sequence: Sequence, end: int) -> _Placed | None:
        """Leave out what only spells the end of a healed prompt; `None` while that goes on."""
        placed = list(enumerate(sequence.tokens(sequence.prompt_kept, end), sequence.prompt_kept))
        owed = self._vocabulary.detokenize(self._prompt[sequence.prompt_kept :])
        for index, (position, token) in enumerate(placed):
            piece = self._vocabulary.token_bytes(token)
            if piece.startswith(owed):
                rest = self._vocabulary.tokenize(piece[len(owed) :], special=False)
                return [(position, part) for part in rest] + placed[index + 1 :]
            if not owed.startswith(piece):
                raise ControllerError("the text after heal() does not restore the prompt")
            owed = owed[len(piece) :]
        return None


def _indices(placed: _Placed, positions: set[int]) -> set[int]:
    return {index for index, (at, _) in enumerate(placed) if at in positions}


def _as_listed(step: Step, token: int, is_veiled: bool) -> Step:
    """Within the request's format, probabilities are shares of what its mask allowed."""
    if (mass := step.log_mask_mass) is not None:
        top = [(other, logprob - mass) for other, logprob in step.top_in_mask]
        step = Step(token, step.logprob - mass, top=top)
    return replace(step, token=token, top=[] if is_veiled else step.top)

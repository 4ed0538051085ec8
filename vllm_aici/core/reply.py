"""The one linear reply that an OpenAI or offline caller gets from a run.

It is the lowest-numbered fork that was not cancelled. A token is released only when nothing can
take it back: its fork is the only candidate left, and its controller has settled it.
"""

from vllm_aici.core.restrictions import Restrictions
from vllm_aici.core.sequence import Sequence
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import ReplyOptions, Splice
from vllm_aici.vocabulary import Vocabulary


class Reply:
    def __init__(self, prompt: list[int], vocabulary: Vocabulary, options: ReplyOptions) -> None:
        self._options = options
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._released: int | None = None  # a position, once there is one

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

    def release(self, sequence: Sequence, restrictions: Restrictions | None) -> list[int]:
        end = sequence.settled if sequence.finish_reason is None else len(sequence)
        if restrictions:
            restrictions.check_reply(sequence, self._released or sequence.prompt_kept, end)
        if self._released is not None:
            tokens = sequence.tokens(self._released, end)
        elif end <= sequence.prompt_kept:
            return []
        else:
            after_prompt = self._after_prompt(sequence, end)
            if after_prompt is None:
                return []
            tokens = after_prompt
        self._released = end
        if self._options.ignore_eos:
            return tokens
        # As in a plain request, the EOS that ends a reply is its last token.
        last = len(tokens) - 1 if sequence.finish_reason in ("aici-stop", "eos") else None
        eos_ids = self._vocabulary.eos_ids
        return [token for i, token in enumerate(tokens) if token not in eos_ids or i == last]

    def _after_prompt(self, sequence: Sequence, end: int) -> list[int] | None:
        """Leave out what only spells the end of a healed prompt; `None` while that goes on."""
        tokens = sequence.tokens(sequence.prompt_kept, end)
        if sequence.prompt_kept == sequence.prompt_len:
            return tokens
        owed = self._vocabulary.detokenize(self._prompt[sequence.prompt_kept :])
        for index, token in enumerate(tokens):
            piece = self._vocabulary.token_bytes(token)
            if piece.startswith(owed):
                rest = self._vocabulary.tokenize(piece[len(owed) :], special=False)
                return rest + tokens[index + 1 :]
            if not owed.startswith(piece):
                raise ControllerError("the text after heal() does not restore the prompt")
            owed = owed[len(piece) :]
        return None

"""Passes a run's reply to a client of an OpenAI route, and ends it where the request says.

A stop ends the reply only if the model wrote it, so text that a controller forced is passed over.
If a controller has yet to set its result at that point, the stop's token waits, and the run goes on
unseen until it has one.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from vllm_aici.core.events import Outcome
from vllm_aici.core.run import Run
from vllm_aici.errors import ControllerError
from vllm_aici.generation.stops import Stops
from vllm_aici.protocol import Program, Step

Reason = Literal["stop", "length", "repetition"]


class Ending(NamedTuple):
    reason: Reason
    stop: str | int | None  # the stop string or token. An EOS is given as its token too
    outcome: Outcome


class Delivery(NamedTuple):
    tokens: list[int]
    steps: list[Step]  # one for each token, if the request wants log probabilities
    ending: Ending | None


class Outlet:
    def __init__(self, run: Run, repeats: Callable[[list[int]], bool] | None = None) -> None:
        """`repeats` says whether a reply that has come this far is to end as a repetition."""
        self._run = run
        self._repeats = repeats
        self._options = run.spec.stack.options
        self._tokens: list[int] = []  # of the reply so far
        self._predicted = 0  # of those
        self._text = bytearray()  # of those, if there are stop strings to look for
        self._stops = Stops(stop.encode() for stop in self._options.stop)
        self._cut: tuple[Reason, str | int | None] | None = None
        self._last = Delivery([], [], None)  # the token that made the cut
        #: A stop string that ends in one of this many first tokens of the reply does not count.
        self.exempt = 0

    def take(self) -> Delivery:
        """What the client may now see. Raises `ControllerError` if the run has failed."""
        run = self._run
        assert run.reply is not None
        tokens, steps = run.release(), run.reply.steps
        if self._cut:
            tokens, steps = [], []
        elif run.error or (run.done and run.chosen is None):
            raise ControllerError(run.error or "the controller cancelled every fork")
        for index, token in enumerate(tokens):
            self._predicted += index in run.reply.predicted
            if cut := self._cut_at(token, index in run.reply.own):
                self._cut, self._last = cut, Delivery([token], steps[index : index + 1], None)
                tokens, steps = tokens[:index], steps[:index]
                break
        ending = self._ending()
        if ending is None:
            return Delivery(tokens, steps, None)
        return Delivery(tokens + self._last.tokens, steps + self._last.steps, ending)

    def _cut_at(self, token: int, is_own: bool) -> tuple[Reason, str | int | None] | None:
        """Add a token to the reply. Return how the reply ends, if it does so here."""
        options = self._options
        self._tokens.append(token)
        if token in options.stop_token_ids and not is_own:
            return "stop", token
        if options.stop and (stop := self._stop_string_in(token)):
            if is_own:
                self.exempt = len(self._tokens)
            elif len(self._tokens) > options.min_tokens:
                return "stop", stop
        may_repeat = options.min_tokens <= len(self._tokens) < self._run.request.max_tokens
        if self._repeats and may_repeat and self._repeats(self._tokens):
            return "repetition", None
        return None

    def _stop_string_in(self, token: int) -> str | None:
        """The first stop string to end in this token."""
        vocabulary, options = self._run.context.vocabulary, self._options
        piece = vocabulary.token_bytes(token)
        if not piece and options.shows_special_tokens:
            piece = vocabulary.spell([token]).encode()
        self._text += piece
        match = self._stops.find(self._text, after=len(self._text) - len(piece))
        return match.text.decode() if match else None

    def _ending(self) -> Ending | None:
        run = self._run
        assert run.reply is not None
        if self._cut is None:
            if not run.done or run.reply.unscored:
                return None
            if run.chosen is not None and run.chosen.finish_reason == "length":
                return Ending("length", None, self._outcome())
            last = self._tokens[-1] if self._tokens else None
            return Ending(
                "stop", last if last in run.context.vocabulary.eos_ids else None, self._outcome()
            )
        outcome = self._outcome()
        if run.error:
            outcome.warnings.append(f"the controller failed after the reply's end: {run.error}")
        elif not run.done:
            programs = run.spec.program, *(entry.program for entry in run.spec.stack.inner)
            pairs = zip(programs, outcome.results, strict=False)
            if any(result is None and _may_set_result(program) for program, result in pairs):
                return None
            outcome.warnings.append("a stop ended the reply before its controller had finished")
        return Ending(*self._cut, outcome)

    def _outcome(self) -> Outcome:
        """A predicted token counts as accepted only if it is in the reply."""
        run, kept = self._run, self._predicted
        if not run.spec.prediction:
            return run.outcome()
        checked = run.usage.accepted_prediction + run.usage.rejected_prediction
        return replace(run.outcome(), prediction=(kept, checked - kept))


def _may_set_result(program: Program | None) -> bool:
    """A program that plainly sets none is not kept running for one."""
    if program is None or program.language not in ("python", "javascript"):
        return False
    is_readable = program.source and not program.filename.endswith(".zip")
    return not is_readable or re.search(rb"set_?[rR]esult", program.source) is not None

"""One choice of an OpenAI reply: from a run's tokens to text, cut at the request's stops."""

import codecs
from collections.abc import Callable
from typing import NamedTuple

from vllm_aici.core.events import Outcome
from vllm_aici.core.outlet import Ending, Outlet
from vllm_aici.core.run import Run
from vllm_aici.errors import ControllerError


class Delta(NamedTuple):
    choice: int
    text: str
    tokens: tuple[int, ...] = ()
    finish_reason: str | None = None  # in the last one, and so are the rest
    stop: str | int | None = None  # the string or the token that ended it
    outcome: Outcome | None = None  # if it had a controller
    error: str = ""
    status: int = 400  # of the error


class Choice:
    """The `Listener` of its run. Unless `streamed`, it posts one delta in all."""

    def __init__(
        self, index: int, run: Run, streamed: bool, post: Callable[[Delta], object]
    ) -> None:
        self._index = index
        self._outlet = Outlet(run)
        self._stops = run.spec.stack.options.stop
        self._streamed = streamed
        self._post = post
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._text = ""  # not yet posted
        self._tokens: list[int] = []  # likewise

    def __call__(self, run: Run) -> bool:
        try:
            tokens, _, ending = self._outlet.take()
        except ControllerError as error:
            self._post(Delta(self._index, "", (), "error", error=str(error), status=run.status))
            return True
        self._tokens += tokens
        shown = tokens[:-1] if ending and isinstance(ending.stop, int) else tokens
        self._text += self._decode(b"".join(map(run.context.vocabulary.token_bytes, shown)))
        if ending:
            self._finish(run, ending)
        elif self._streamed and (ready := self._text[: len(self._text) - self._undecided()]):
            self._text = self._text[len(ready) :]
            self._post(Delta(self._index, ready, tuple(self._tokens)))
            self._tokens.clear()
        return ending is not None

    def _undecided(self) -> int:
        """How many of the last characters could still become a stop string."""
        for length in range(len(self._text), 0, -1):
            if any(stop.startswith(self._text[-length:]) for stop in self._stops):
                return length
        return 0

    def _finish(self, run: Run, ending: Ending) -> None:
        text, stop = self._text + self._decode(b"", True), ending.stop
        if isinstance(stop, str):
            # The stop ends in the last token. One that a controller forced before that stays.
            last = len(run.context.vocabulary.token_bytes(self._tokens[-1]))
            before = len(text.encode()[:-last].decode(errors="ignore"))
            text = text[: text.find(stop, max(0, before - len(stop) + 1))]
        elif stop not in run.spec.stack.options.stop_token_ids:
            stop = None
        outcome = ending.outcome if run.spec.program else None
        self._post(Delta(self._index, text, tuple(self._tokens), ending.reason, stop, outcome))

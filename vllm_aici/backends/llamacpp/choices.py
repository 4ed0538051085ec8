"""One choice of an OpenAI reply: from a run's tokens to text, cut at the request's stops."""

import codecs
from collections.abc import Callable
from typing import NamedTuple

from vllm_aici.core.events import Outcome
from vllm_aici.core.run import Run


class Delta(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None = None  # in the last one, and so are the rest
    num_tokens: int = 0
    stop: str | int | None = None  # the string or the token that ended it
    outcome: Outcome | None = None  # if it had a controller
    error: str = ""


class Choice:
    """The `Listener` of its run. Unless `streamed`, it posts one delta in all."""

    def __init__(
        self,
        index: int,
        stops: list[str],
        stop_ids: list[int],
        streamed: bool,
        post: Callable[[Delta], object],
    ) -> None:
        self._index = index
        self._stops = stops
        self._stop_ids = set(stop_ids)
        self._streamed = streamed
        self._post = post
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._text = ""  # not yet posted
        self._num_tokens = 0

    def __call__(self, run: Run) -> bool:
        tokens = run.release()
        if run.error or (run.done and run.chosen is None):
            error = run.error or "the controller cancelled every fork"
            self._post(Delta(self._index, "", "error", error=error))
            return True
        for token in tokens:
            self._num_tokens += 1
            if token in self._stop_ids:
                return self._finish(run, "stop", token)
            if stop := self._append(self._decode(run.context.vocabulary.token_bytes(token))):
                return self._finish(run, "stop", stop)
        if run.done and run.chosen:
            self._text += self._decode(b"", True)
            return self._finish(run, "length" if run.chosen.finish_reason == "length" else "stop")
        if self._streamed and (ready := self._text[: len(self._text) - self._undecided()]):
            self._text = self._text[len(ready) :]
            self._post(Delta(self._index, ready))
        return False

    def _append(self, text: str) -> str | None:
        """If that completes a stop string, cut the text before it, and return it."""
        before, self._text = len(self._text), self._text + text
        places = ((self._text.find(s, max(0, before - len(s) + 1)), s) for s in self._stops)
        place, stop = min((pair for pair in places if pair[0] >= 0), default=(None, None))
        self._text = self._text[:place]
        return stop

    def _undecided(self) -> int:
        """How many of the last characters could still become a stop string."""
        for length in range(len(self._text), 0, -1):
            if any(stop.startswith(self._text[-length:]) for stop in self._stops):
                return length
        return 0

    def _finish(self, run: Run, reason: str, stop: str | int | None = None) -> bool:
        outcome = run.outcome() if run.spec.program else None
        if outcome and not run.done:
            outcome.warnings.append("a stop ended the reply before its controller had finished")
        self._post(Delta(self._index, self._text, reason, self._num_tokens, stop, outcome))
        return True

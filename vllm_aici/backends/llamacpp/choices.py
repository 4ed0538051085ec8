"""One choice of an OpenAI reply: from a run's tokens to text, cut at the request's stops."""

import codecs
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_aici.backends.llamacpp.calls import CallSplitter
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
    calls: tuple[Any, ...] = ()  # in OpenAI's form


class Choice:
    """The `Listener` of its run. Unless `streamed`, it posts one delta in all."""

    def __init__(
        self,
        index: int,
        run: Run,
        streamed: bool,
        post: Callable[[Delta], object],
        splitter: CallSplitter | None = None,
    ) -> None:
        self._index = index
        self._outlet = Outlet(run)
        self._stops = run.spec.stack.options.stop
        self._streamed = streamed
        self._post = post
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._text = ""  # not yet posted
        self._tokens: list[int] = []  # likewise
        self._calls: list[Any] = []  # likewise
        self._splitter = splitter

    def __call__(self, run: Run) -> bool:
        try:
            tokens, _, ending = self._outlet.take()
        except ControllerError as error:
            self._post(Delta(self._index, "", (), "error", error=str(error), status=run.status))
            return True
        self._tokens += tokens
        shown = tokens[:-1] if ending and isinstance(ending.stop, int) else tokens
        if self._splitter:
            is_cut = ending is not None and (
                ending.reason != "stop" or isinstance(ending.stop, str)
            )
            text, calls = self._splitter.take(shown, ending is not None, is_cut)
            self._calls += calls
        else:
            text = run.context.vocabulary.detokenize(shown)
        self._text += self._decode(text)
        if ending:
            self._finish(run, ending)
        elif self._streamed:
            ready = self._text[: len(self._text) - self._undecided()]
            if ready or self._calls:
                self._text = self._text[len(ready) :]
                self._post(Delta(self._index, ready, tuple(self._tokens), calls=tuple(self._calls)))
                self._tokens, self._calls = [], []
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
            found = text.find(stop, max(0, before - len(stop) + 1))
            text = text if found < 0 else text[:found]  # it may have ended a call
        elif stop not in run.spec.stack.options.stop_token_ids:
            stop = None
        outcome = ending.outcome if run.spec.program else None
        has_called = self._splitter and self._splitter.count and ending.reason == "stop"
        reason = "tool_calls" if has_called else ending.reason
        tokens, calls = tuple(self._tokens), tuple(self._calls)
        self._post(Delta(self._index, text, tokens, reason, stop, outcome, calls=calls))

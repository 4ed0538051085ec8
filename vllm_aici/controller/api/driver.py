"""How a program starts.

Its top level runs first and calls `start`, which runs the coroutine to its first `await`. When
the top level is through, the prompt arrives and the coroutine runs to its end.
"""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

from vllm_aici.controller import callbacks
from vllm_aici.controller.api.branches import MidProcessResult, lowered
from vllm_aici.controller.api.tokens import Token, all_tokens
from vllm_aici.controller.session import Signal, current
from vllm_aici.errors import ControllerError

Main = Coroutine[Any, Any, Any] | Callable[[], Coroutine[Any, Any, Any]]


def run_program(top_level: Callable[[], object]) -> None:
    """A runtime's way in. `top_level` must call `start`, `test` or `register`."""
    session = current()
    session.loading = True
    top_level()
    if session.main is None:
        raise ControllerError("the program never called aici.start(main()) at its top level")
    session.begin()
    session.main()


class AiciCallbacks:
    """The low-level interface: subclass it, and pass an instance to `register`."""

    def init_prompt(self, prompt: list[Token]) -> None:
        """Called once, before the first step."""

    def mid_process(
        self, backtrack: int, tokens: list[Token], fork_group: list[int]
    ) -> MidProcessResult:
        """Given what the last step changed, answer the next."""
        return MidProcessResult.bias(all_tokens())


class AiciAsync(AiciCallbacks):
    """Runs a coroutine as the controller."""

    instance: ClassVar["AiciAsync | None"] = None

    def __init__(self, main: Main) -> None:
        coroutine = main() if callable(main) else main
        if not inspect.iscoroutine(coroutine):
            raise TypeError("start needs a coroutine: define `async def main()` and pass main()")
        try:
            _set_main(self._finish)
        except RuntimeError:
            coroutine.close()  # or Python warns that it was never awaited
            raise
        AiciAsync.instance = self
        self._coroutine = coroutine
        self._signal = self._resume()

    @property
    def fork_group(self) -> list[int]:
        """The ids of the forks that the last step made, or else this fork's own."""
        return current().fork_group

    def _finish(self) -> None:
        if self._signal is Signal.NEED_PROMPT:
            self._resume()

    def _resume(self) -> Signal:
        try:
            signal = self._coroutine.send(None)
            while not isinstance(signal, Signal):
                error = TypeError("a controller can await only what pyaici.server provides")
                signal = self._coroutine.throw(error)
        except StopIteration:
            return Signal.STOP
        return signal


def start(main: Main) -> AiciAsync:
    """Make a coroutine the controller. Call it once, at the top level."""
    return AiciAsync(main)


def test(main: Main) -> AiciAsync:
    """Like `start`, and log `TEST OK` if the coroutine returns."""

    async def report() -> None:
        await (main() if callable(main) else main)
        print("TEST OK")

    return AiciAsync(report())


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported


def register(controller: AiciCallbacks) -> None:
    """Make low-level callbacks the controller, instead of a coroutine."""

    def mid_process(taken: callbacks.Taken, fork_group: list[int]) -> list[callbacks.Branch]:
        return lowered(controller.mid_process(taken.backtrack, taken.tokens, fork_group))

    def main() -> None:
        session = current()
        session.undo_heal()
        controller.init_prompt(list(session.tokens))
        callbacks.drive(session, mid_process)

    _set_main(main)


def _set_main(main: Callable[[], None]) -> None:
    session = current()
    if session.main is not None:
        raise RuntimeError("a program calls start, test or register only once")
    session.main = main

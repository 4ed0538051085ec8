"""The event loop.

Every asynchronous function of the API first waits for a turn. Turns are given one at a time, in
order, and only when no job is left. So a rejection that is unhandled then fails the fork, and the
labels that the program has dropped no longer hold text back.
"""

import contextlib
import json

import _quickjs

from vllm_aici.config import flag
from vllm_aici.controller import api as aici
from vllm_aici.controller.api.driver import run_program
from vllm_aici.controller.session import Session, ready
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Program
from vllm_aici.runtimes.javascript.bridge import Bridge, Stopped
from vllm_aici.runtimes.javascript.engine import Engine
from vllm_aici.runtimes.javascript.modules import LIBRARY, Modules, library
from vllm_aici.vocabulary import Vocabulary

# Given up on failure, so that a program that has used all its memory can still be reported.
_RESERVE_BYTES = 2 << 20


def preload(vocabulary: Vocabulary) -> None:
    library()


def run(session: Session, program: Program) -> None:
    loop = _Loop(Modules(program))
    with contextlib.suppress(Stopped):
        run_program(lambda: aici.start(loop.run()))


class _Loop:
    def __init__(self, modules: Modules) -> None:
        self._main = modules.main
        self._engine = Engine(modules.find)
        self._context = self._engine.context
        self._bridge = Bridge(lambda *arguments: self._context.get("__callBack")(*arguments))
        self._context.add_callable("__call", self._bridge.call)
        self._context.add_callable("__release", self._bridge.release)
        self._context.add_callable("__runJobs", self._run_jobs)

    async def run(self) -> None:
        reserve = bytes(_RESERVE_BYTES)
        try:
            self._context.module(
                f'import {{ load }} from "{LIBRARY}runtime.js"; load({json.dumps(self._main)});'
            )
            self._settle()
            await ready()
            next_turn = self._context.get("__nextTurn")
            while next_turn():
                self._settle()
            self._settle()
        except _quickjs.JSException as error:
            raise self._bridge.fatal or _failure(str(error)) from None
        finally:
            del reserve

    def _run_jobs(self) -> None:
        while self._bridge.fatal is None and self._context.execute_pending_job():
            pass

    def _settle(self) -> None:
        self._run_jobs()
        if self._bridge.fatal:
            raise self._bridge.fatal
        if report := self._context.get("__failure")():
            raise _failure(json.loads(report))


def _failure(report: str) -> ControllerError:
    # With no memory left for an error object, QuickJS throws null.
    if report.partition("\n")[0] in ("InternalError: out of memory", "null", "Uncaught null"):
        report = f"{report.rstrip()}\nthe controller seems out of memory; see {flag('memory_mb')}"
    return ControllerError(report)

"""The thread that runs the host loop for a server. Every run and all of `core` belong to it."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

from vllm_aici.backends.llamacpp.calls import with_parsers
from vllm_aici.backends.llamacpp.model import LlamaModel
from vllm_aici.backends.llamacpp.native import Llama
from vllm_aici.backends.llamacpp.options import LlamaOptions
from vllm_aici.config import Config
from vllm_aici.core.context import Context
from vllm_aici.core.run import Run
from vllm_aici.errors import Refusal
from vllm_aici.host.loop import Host
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.sandbox.host import open_pool_for_server
from vllm_aici.vocabulary import Vocabulary
from vllm_aici.vocabulary.gguf import GgufTokenizer

logger = logging.getLogger(__name__)

# Called in the engine's thread whenever its run has changed. It returns true to end the run.
Listener = Callable[[Run], bool]
T = TypeVar("T")
FAILED = "the engine failed; see the server's log"
STOPPING = "the server is shutting down"


class Engine:
    def __init__(self, path: Path, options: LlamaOptions, config: Config) -> None:
        spec = with_parsers(GgufTokenizer(path).spec(), options.tool_call_parser)
        self.llama = Llama(path, options)
        config = config.sized_for(options.parallel, self.llama.max_model_len)
        self.context = Context(config, Vocabulary(spec), self.llama.max_model_len)
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        wake = partial(self._commands.put, lambda: None)
        self.pool = open_pool_for_server(spec, config, wake)
        self.model = LlamaModel(self.llama)
        self.host = Host(Supervisor(self.context, self.pool, wake), self.model)
        self._listeners: dict[Run, Listener] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._loop, name="aici-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def call(self, function: Callable[[], T]) -> "Future[T]":
        """Have the engine's thread call `function`, between two steps."""
        future: Future[T] = Future()

        def command() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._commands.put(command)
        return future

    def submit(self, listeners: dict[Run, Listener]) -> "Future[None]":
        """All of these runs are accepted, or the future raises `Refusal` and none is."""
        return self.call(partial(self._submit, listeners))

    def abort(self, run: Run) -> None:
        self._commands.put(partial(self._remove, run))

    def stop_runs(self) -> None:
        self._commands.put(partial(self._fail_all, STOPPING))

    def close(self) -> None:
        self._commands.put(partial(setattr, self, "_closing", True))
        self._thread.join()
        self.host.supervisor.close()
        self.llama.close()

    def _loop(self) -> None:
        busy = False
        while not self._closing:
            if not busy:
                self._commands.get()()
            for _ in range(self._commands.qsize()):
                self._commands.get()()
            try:
                busy = self.host.turn(self.model) or self.host.owes_answer
            except Exception:
                logger.exception("A step failed")
                self._fail_all(FAILED)
                self.model.batcher.cache.clear()
                busy = False
            busy |= self._report()

    def _submit(self, listeners: dict[Run, Listener]) -> None:
        try:
            for run, listener in listeners.items():
                self._listeners[run] = listener
                self.host.submit(run)
        except Refusal:
            for run in listeners:
                self._remove(run, refused=True)
            raise

    def _report(self) -> bool:
        """Return whether any run had changed."""
        changed = self.host.supervisor.changed
        runs = list(changed)
        changed.clear()
        for run in runs:
            try:
                ended = self._listeners[run](run)
            except Exception:
                logger.exception("Failed to report a run")
                ended = True
            if ended or run.done:
                self._remove(run)
        return bool(runs)

    def _remove(self, run: Run, refused: bool = False) -> None:
        if self._listeners.pop(run, None):
            self.host.remove(run, refused)

    def _fail_all(self, error: str) -> None:
        for run in self._listeners:
            self.host.supervisor.abort(run, error)

"""Finds out what a preset in shadow would have done to a reply that has already been sent.

The client's request was a plain one, so nothing here can change or delay its reply. Afterwards the
preset's stack runs in a sandbox with no model, and is retold the reply token by token. At the first
thing that it would change we stop, since only the model knows how the reply would have gone on.
"""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.core.context import Context
from vllm_aici.core.run import Run
from vllm_aici.core.run.retelling import Retelling
from vllm_aici.errors import Refusal
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.registry.stacks import Preset, may_call_rest
from vllm_aici.sandbox.host import open_pool_for_server
from vllm_aici.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MAX_WAITING = 256  # replies. Further ones are skipped
Verdict = Literal["same", "changed", "failed", "skipped"]
_PUMP_S = 0.05


class PlainReply(NamedTuple):
    request_id: str
    prompt: list[int]
    tokens: list[int]
    request: p.RequestInfo
    options: p.ReplyOptions = p.ReplyOptions()
    chat: p.ChatFormat = p.ChatFormat()
    conversation: p.Conversation = p.Conversation()


class Shadows:
    """It has a thread and sandboxes of its own, which start when a preset first needs them."""

    def __init__(self, vocabulary: Vocabulary, config: Config, max_model_len: int) -> None:
        workers = min(1, config.shared_workers)
        config = replace(config, spare_sandboxes=1, shared_workers=workers)
        self._context = Context(config.sized_for(1, max_model_len), vocabulary, max_model_len)
        self._supervisor: Supervisor | None = None
        self._jobs = queue.PriorityQueue[tuple[int, int, Callable[[], None] | None]]()
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._work, name="aici-shadow", daemon=True)

    def check(self, preset: Preset) -> None:
        """Refuse a preset in shadow whose effect cannot be told without the model. This blocks."""
        if preset.mode != "shadow" or not preset.entries:
            return
        writers = (e.program.name for e in preset.entries if not may_call_rest(e.program))
        if writer := next(writers, None):
            raise Refusal(f"it cannot run in shadow, because {writer} writes its own reply")
        outcome = Future[str]()

        def try_out() -> None:
            try:
                outcome.set_result(self._try_out(preset))
            except Exception as error:
                outcome.set_exception(Refusal(f"it cannot be tried in shadow: {error}", 500))

        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((0, next(self._numbers), try_out))
        if cause := outcome.result():
            raise Refusal(f"it cannot run in shadow, because it {cause} before the reply begins")

    def examine(
        self, preset: Preset, reply: PlainReply, report: Callable[[Verdict, dict[str, int]], None]
    ) -> None:
        """`report` is called later, from another thread, with the run's counts."""
        if not preset.entries:
            report("same", {})
        elif self._jobs.qsize() >= MAX_WAITING:
            report("skipped", {})
        else:
            self._jobs.put((1, next(self._numbers), partial(self._examine, preset, reply, report)))

    def close(self) -> None:
        if self._thread.is_alive():
            self._jobs.put((-1, next(self._numbers), None))
            self._thread.join(5)  # the kernel ends its sandboxes with this process in any case

    def _work(self) -> None:
        while job := self._jobs.get()[2]:
            try:
                job()
            except Exception:
                logger.exception("Failed to report on a preset in shadow")
        if self._supervisor:
            self._supervisor.close()

    def _try_out(self, preset: Preset) -> str:
        """What the stack does before its first token that a plain request would not."""
        prompt = self._context.vocabulary.tokenize_prompt("Hello")
        run = self._run(preset, PlainReply("trial", prompt, [], p.RequestInfo(16)))
        try:
            self._until_it_asks(run)
            first = run.sequences[0]
            if run.error:
                return ""  # that may depend on the request, and each failure is counted
            is_edited = first.tokens(0, len(first)) != list(run.prompt)
            if not (cause := _needs_the_model(run)) and (run.done or is_edited):
                return "ends" if run.done else "edits the text"
            return cause
        finally:
            self._end(run)

    def _examine(
        self, preset: Preset, reply: PlainReply, report: Callable[[Verdict, dict[str, int]], None]
    ) -> None:
        run = self._run(preset, reply)
        try:
            verdict = self._retell(run, Retelling(reply.prompt + reply.tokens))
        except Exception:
            logger.exception("Failed to run the preset %s in shadow", preset.name)
            verdict = "skipped"
        report(verdict, self._end(run))

    def _retell(self, run: Run, retelling: Retelling) -> Verdict:
        sequence, tokens = run.sequences[0], retelling.tokens
        has_eos = not run.spec.stack.options.ignore_eos and (
            tokens[-1] in self._context.vocabulary.eos_ids
        )
        while True:
            self._until_it_asks(run)
            if run.error:
                return "failed"
            if run.tally.total("rewinds") or run.chosen is not sequence or _needs_the_model(run):
                return "changed"
            if not retelling.advance(run, sequence) or len(sequence) > len(tokens):
                return "changed"
            if run.done:
                return "same" if len(sequence) >= len(tokens) - has_eos else "changed"
            if isinstance(sequence.call, p.Sample):  # for a token past the reply's end
                return "changed" if has_eos and not sequence.call.private else "same"

    def _run(self, preset: Preset, reply: PlainReply) -> Run:
        options = replace(reply.options, logprobs=None, keep_stop=True)
        spec = replace(
            preset.resolved().spec(options),
            reply=True,
            chat=reply.chat,
            conversation=reply.conversation,
            request_id=reply.request_id,
            fallback=None,
        )
        return Run(self._context, spec, reply.prompt, reply.request)

    def _until_it_asks(self, run: Run) -> None:
        """Start the run if need be, and carry messages while its guest has more to say."""
        if self._supervisor is None:
            spec, config = self._context.vocabulary.spec, self._context.config
            pool = open_pool_for_server(spec, config, lambda: None)
            self._supervisor = Supervisor(self._context, pool, lambda: None)
        if not (run.live or run.done):
            self._supervisor.submit(run)
            self._supervisor.admit()
        self._supervisor.act(run)
        while run.sequences[0].owes_answer:
            self._supervisor.pump(_PUMP_S)

    def _end(self, run: Run) -> dict[str, int]:
        if self._supervisor:
            self._supervisor.abort(run)
            self._supervisor.changed.clear()
            self._supervisor.births.clear()
        counts = dict(self._context.counts)
        self._context.counts.clear()
        return counts


def _needs_the_model(run: Run) -> str:
    """What the run does, if anything, that the tokens of a plain reply cannot answer."""
    first = run.sequences[0]
    if len(run.sequences) > 1:
        return "forks"
    if replace(first.sampling, track=False, entropy=False, top=0) != p.Sampling():
        return "changes the sampling"
    if not isinstance(first.call, p.Sample | None):
        return "asks the model for more than tokens"
    return ""

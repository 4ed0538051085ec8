"""One `/v1/run` request's reports, on their way from the engine to a reader of any speed."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import msgspec

from vllm_aici import wire
from vllm_aici.config import MIB
from vllm_aici.core.events import FinishReason, Report
from vllm_aici.core.transcript import Transcript

logger = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 64 * MIB
KEEP_ALIVE_S = 10.0

_decode = msgspec.msgpack.Decoder(Report).decode


class RunStream:
    def __init__(self, transcript: Transcript, outputs: AsyncGenerator[Any, None]) -> None:
        """`outputs` is the carrier's. Closing it makes vLLM abort the run."""
        self.transcript = transcript
        self.status = 200  # of the run, once it has ended
        self._reports: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._overflowed = False
        self._changed = asyncio.Event()
        self._carrier = asyncio.create_task(self._drain(outputs))
        self.on_end(self._changed.set)

    def put(self, report: bytes) -> None:
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self._overflowed = True
            self.close()
        if not self._overflowed:
            self._reports.append(report)
            self._backlog_bytes += len(report)
            self._changed.set()

    def on_end(self, callback: Callable[[], object]) -> None:
        self._carrier.add_done_callback(lambda _: callback())

    def close(self) -> None:
        self._carrier.cancel()

    async def accepted(self) -> None:
        """Wait for the engine's first word, and raise what vLLM raised if that is a refusal."""
        await self._changed.wait()
        if not self._reports and self._carrier.done() and (error := self._carrier.result()):
            raise error

    async def events(self) -> AsyncIterator[wire.StreamEvent]:
        while self._reports or not self._carrier.done():
            if not self._reports:
                self._changed.clear()
                try:
                    await asyncio.wait_for(self._changed.wait(), KEEP_ALIVE_S)
                except TimeoutError:
                    yield wire.KeepAlive()
                continue
            encoded = self._reports.popleft()
            self._backlog_bytes -= len(encoded)
            report = _decode(encoded)
            for event in self._with_status(self.transcript.add(report), report.status):
                for fork in event.forks if isinstance(event, wire.RunDelta) else ():
                    fork.failed_entry = report.culprits.get(fork.index) if fork.error else None
                yield event
            if report.done:
                return
            await asyncio.sleep(0)  # a long backlog must not hold up other requests
        reason, error, status = self._why_cut_short()
        for event in self._with_status(self.transcript.cut_short(reason, error), status):
            yield event

    def _with_status(
        self, events: list[wire.RunDelta | wire.AskEvent], status: int
    ) -> list[wire.RunDelta | wire.AskEvent]:
        deltas = [event for event in events if isinstance(event, wire.RunDelta)]
        if deltas:
            deltas[-1].status = status
        self.status = status
        return events

    def _why_cut_short(self) -> tuple[FinishReason, str, int]:
        if self._overflowed:
            return "fail", f"the client fell {MAX_BACKLOG_BYTES} bytes of events behind", 400
        if not self._carrier.cancelled() and (error := self._carrier.result()):
            logger.error("A run ended early: %r", error)
            return "fail", "the engine has failed or is shutting down; see the server's log", 500
        return "abort", "the server aborted the run", 500

    @staticmethod
    async def _drain(outputs: AsyncGenerator[Any, None]) -> Exception | None:
        try:
            async for _ in outputs:
                pass
        except Exception as error:
            return error
        return None

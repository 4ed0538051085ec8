"""Shows a run: its text or logs as it goes, and then what came of it."""

import json
import sys
import time
from collections import defaultdict
from dataclasses import dataclass

import msgspec

from pyaici.cli.common.terminal import harmless, painted, wants_colour
from pyaici.results import BACKTRACK_MARK, inherited_text
from vllm_aici import wire

_FAILURES = ("fail", "deadlock", "aici-out-of-fuel")


@dataclass
class _Span:
    style: str
    data: bytes


class History:
    """All that one fork has said, including what it took back."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []

    def add(self, delta: wire.ForkDelta) -> None:
        self._append("inherited", inherited_text(delta))
        for piece in delta.pieces:
            self._strike(piece.removed_bytes)
            self._append(piece.kind, piece.text)

    def painted(self) -> str:
        return "".join(painted(s.data.decode(errors="replace"), s.style) for s in self._spans)

    def _append(self, style: str, text: str) -> None:
        if self._spans and self._spans[-1].style == style:
            self._spans[-1].data += text.encode()
        elif text:
            self._spans.append(_Span(style, text.encode()))

    def _strike(self, count: int) -> None:
        index = len(self._spans)
        while count and index:
            index -= 1
            span = self._spans[index]
            if span.style != "backtracked":
                kept = max(0, len(span.data) - count)
                count -= len(span.data) - kept
                self._spans.insert(index + 1, _Span("backtracked", span.data[kept:]))
                span.data = span.data[:kept]


class Display:
    """`level` is `--log-level`. With `as_json`, standard output gets the result alone."""

    def __init__(self, level: int, as_json: bool) -> None:
        self._level = 0 if as_json else level
        self._as_json = as_json
        self._colour = wants_colour()
        self._histories: dict[int, History] = defaultdict(History)
        self._open_line: int | None = None  # the fork whose output ended in mid-line
        self._started = time.perf_counter()

    def request(self, description: dict[str, object]) -> None:
        if self._level >= 4:
            self._line(f"[Request] {json.dumps(description)}")

    def event(self, event: wire.StreamEvent) -> None:
        if self._level >= 5:
            self._line(f"[Event] {msgspec.json.encode(event).decode()}")
        for delta in event.forks if isinstance(event, wire.RunDelta) else []:
            self._histories[delta.index].add(delta)
            if self._level >= 3:
                self._prefixed_logs(delta)
            elif self._level == 2 and delta.index == 0:
                self._write(0, harmless(delta.logs))
            elif self._level == 1 and delta.index == 0:
                self._write(0, self._live_text(delta))

    def ask(self, value: object) -> object:
        """Have the user answer: with a line of JSON, or else of text."""
        self._end_line()
        print(f"[Ask] {_json(value)}\n> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            raise ValueError("the controller asks for an answer, and standard input has none")
        try:
            return msgspec.json.decode(line)
        except msgspec.DecodeError:
            return line.rstrip("\r\n")

    def finish(self, result: wire.RunResult) -> int:
        """Returns the command's exit status."""
        if self._as_json:
            print(json.dumps(msgspec.to_builtins(result)))
        else:
            self._summarize(result)
        sys.stdout.flush()
        failed = [f for f in result.forks if f.error or f.finish_reason in _FAILURES]
        for fork in failed:
            error = fork.error.strip() or fork.finish_reason
            if self._level >= 3 and error in fork.logs:  # which have shown the traceback
                error = next(line for line in error.splitlines()[::-1] if line[:1].strip())
            print(f"aici: fork {fork.index} failed: {harmless(error)}", file=sys.stderr)
        return 1 if failed else 0

    def _summarize(self, result: wire.RunResult) -> None:
        self._end_line()
        for fork in result.forks:
            label = f"Response {fork.index}" if len(result.forks) > 1 else "Response"
            text = self._histories[fork.index].painted() if self._colour else harmless(fork.text)
            print(f"[{label}] {text}")
        if self._colour:
            print("[Key]", *(painted(name, name) for name in ("forced", "sampled", "backtracked")))
        endings = ", ".join(fork.finish_reason for fork in result.forks)
        usage = result.usage
        self._line(
            f"[Usage] {usage.sampled_tokens} sampled, {usage.ff_tokens} fed, "
            f"{usage.computed_tokens} computed, {usage.steps} steps, "
            f"{time.perf_counter() - self._started:.2f} s; ended with {endings}"
        )
        if result.variables:
            print(f"[Storage] {_json(result.variables)}")
        if result.result is not None:
            print(f"[Result] {_json(result.result)}")

    def _live_text(self, delta: wire.ForkDelta) -> str:
        if not self._colour:
            return harmless(delta.text)
        return "".join(
            BACKTRACK_MARK * bool(piece.backtrack) + painted(piece.text, piece.kind)
            for piece in delta.pieces
        )

    def _prefixed_logs(self, delta: wire.ForkDelta) -> None:
        for line in harmless(delta.logs).splitlines(keepends=True):
            if self._open_line != delta.index:
                self._end_line()
                line = f"[{delta.index}]: {line}"
            self._write(delta.index, line)

    def _write(self, fork: int, text: str) -> None:
        if text:
            print(text, end="", flush=True)
            self._open_line = None if text.endswith("\n") else fork

    def _line(self, text: str) -> None:
        self._end_line()
        print(harmless(text), flush=True)

    def _end_line(self) -> None:
        if self._open_line is not None:
            self._write(self._open_line, "\n")


def _json(value: object) -> str:
    return harmless(json.dumps(value, ensure_ascii=False))

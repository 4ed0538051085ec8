"""From what a server sends to what a caller wants: events, a run's result, a controller's value."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pyaici.endpoint import error_message
from pyaici.errors import APIError, TransportError
from vllm_aici import wire

BACKTRACK_MARK = " ↩ "
_KINDS = {kind.__struct_config__.tag: kind for kind in wire.StreamEvent.__args__}


def result_of(choice: Any) -> Any:
    """What the controller gave `set_result`, or `None`.

    `choice` is an OpenAI choice, as an object or a dict, or vLLM's `CompletionOutput`, or a reply
    of `/v1/responses` or `/v1/messages`. Of a stack, this is the innermost result.
    """

    def get(name: str) -> Any:
        return choice.get(name) if isinstance(choice, dict) else getattr(choice, name, None)

    if get("choices") is not None or get("outputs") is not None:
        raise TypeError("result_of takes one choice, such as response.choices[0]")
    return aici["result"] if (aici := get("aici")) else None


class EventReader:
    """Parses a stream's bytes. Only a newline ends a line, though JSON may hold U+2028."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._done = False

    def feed(self, chunk: bytes) -> Iterator[wire.StreamEvent]:
        self._pending += chunk
        if b"\n" not in chunk:
            return
        *lines, self._pending = self._pending.split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := self._parse(line[5:].strip())):
                yield event

    def finish(self) -> None:
        if not self._done:
            raise TransportError("the stream ended before the run did")

    def _parse(self, data: bytearray) -> wire.StreamEvent | None:
        if data == b"[DONE]":
            self._done = True
            return None
        document = msgspec.json.decode(data, type=dict)
        if kind := _KINDS.get(str(document.get("object"))):
            return msgspec.convert(document, kind)
        if "error" in document or document.get("object") == "error":
            raise APIError(error_message(data.decode()), 500)
        return None  # from a newer server


@dataclass
class _Fork:
    text: bytearray = field(default_factory=bytearray)
    token_ids: list[int] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    error: str = ""
    finish_reason: str = ""


class Transcript:
    """Folds a stream into the result that the server gives for `"stream": false`."""

    def __init__(self) -> None:
        self._start = wire.InitialRun("", 0, "")
        self._last = wire.RunDelta([], wire.Usage())
        self._forks: dict[int, _Fork] = {}
        self._variables: dict[str, bytes] = {}

    def add(self, event: wire.StreamEvent) -> None:
        if isinstance(event, wire.InitialRun):
            self._start = event
        elif isinstance(event, wire.RunDelta):
            self._last = event
            for delta in event.forks:
                self._add_fork(delta)
                for command in delta.storage:
                    self._write(command["WriteVar"])

    def result(self) -> wire.RunResult:
        return wire.RunResult(
            id=self._start.id,
            model=self._start.model,
            forks=[
                wire.ForkResult(
                    index,
                    fork.text.decode(errors="replace"),
                    fork.token_ids,
                    "".join(fork.logs),
                    fork.error,
                    fork.finish_reason,
                )
                for index, fork in sorted(self._forks.items())
            ],
            variables={
                name: value.decode(errors="replace") for name, value in self._variables.items()
            },
            usage=self._last.usage,
            result=self._last.result,
            results=self._last.results,
            warnings=self._last.warnings,
        )

    def _add_fork(self, delta: wire.ForkDelta) -> None:
        fork = self._forks.setdefault(delta.index, _Fork())
        fork.text += inherited_text(delta).encode()
        for piece in delta.pieces:
            fork.text[max(0, len(fork.text) - piece.removed_bytes) :] = piece.text.encode()
        fork.token_ids[len(fork.token_ids) - delta.backtrack :] = delta.token_ids
        fork.logs.append(delta.logs)
        fork.error += delta.error
        fork.finish_reason = delta.finish_reason or fork.finish_reason

    def _write(self, write: dict[str, Any]) -> None:
        kept = self._variables.get(write["name"], b"") if write["op"] == "Append" else b""
        self._variables[write["name"]] = kept + bytes.fromhex(write["value"])


def inherited_text(delta: wire.ForkDelta) -> str:
    """What stood after the prompt when a new fork began. Its `text` replays that first."""
    if delta.parent is None:
        return ""
    own = "".join(BACKTRACK_MARK * bool(piece.backtrack) + piece.text for piece in delta.pieces)
    return delta.text.removesuffix(own)

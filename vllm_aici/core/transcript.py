"""Turns a run's reports into what a `/v1/run` client sees."""

import codecs
import math
from collections import Counter
from typing import Any

import msgspec

from vllm_aici import wire
from vllm_aici.core import events
from vllm_aici.protocol import WriteVar
from vllm_aici.vocabulary import Vocabulary

BACKTRACK_MARK = " ↩ "


class _Fork:
    def __init__(self, prompt: list[int], vocabulary: Vocabulary) -> None:
        self.prompt = prompt
        self.tokens = list(prompt)
        self.prompt_kept = len(prompt)
        self.reported = 0  # how many of `tokens` the client has
        self.num_pieces = 0
        self.text = ""  # after the prompt, less an incomplete character
        self.logs: list[str] = []
        self.error = ""
        self.finish_reason = ""
        self._vocabulary = vocabulary
        self._data = bytearray()  # of the tokens from `prompt_kept` on
        self._removed = b""  # of the prompt's from there on
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def child(self) -> "_Fork":
        child = _Fork(self.prompt, self._vocabulary)
        child.tokens, child.prompt_kept, child.text = self.tokens[:], self.prompt_kept, self.text
        child._data, child._removed = self._data[:], self._removed
        child._decoder.setstate(self._decoder.getstate())
        return child

    def splice(self, event: events.Spliced) -> wire.Piece:
        self.num_pieces += 1
        before, step = self.text, event.step
        if event.backtrack:
            self._truncate(len(self.tokens) - event.backtrack)
        kept = self.text if before.startswith(self.text) else ""
        added = self._vocabulary.detokenize(event.tokens)
        self.tokens += event.tokens
        self._data += added
        if self.prompt_kept < len(self.prompt) and not self.text:
            self._decode_all()
        else:
            self.text += self._decoder.decode(added)
        piece = wire.Piece(
            "forced" if event.forced else "sampled",
            event.backtrack,
            len(before[len(kept) :].encode()),
            event.tokens,
            self.text[len(kept) :],
            drafted=event.drafted,
            reason=event.reason,
        )
        if step:
            piece.dropped_mass, piece.entropy = step.dropped_mass, step.entropy
            piece.logprob, piece.drawn_logprob = step.logprob, step.drawn_logprob
            # A model may rule tokens out, and JSON has no infinity.
            piece.top_logprobs = [pair for pair in step.top if pair[1] > -math.inf]
        return piece

    def flush(self) -> str:
        tail = self._decoder.decode(b"", final=True)
        self.text += tail
        return tail

    def _truncate(self, length: int) -> None:
        """Detokenize only what goes: a loop of backtracks runs on the server's event loop."""
        detokenize = self._vocabulary.detokenize
        gone = detokenize(self.tokens[max(length, self.prompt_kept) :])
        del self._data[len(self._data) - len(gone) :], self.tokens[length:]
        if length < self.prompt_kept:
            self._removed = detokenize(self.prompt[length : self.prompt_kept]) + self._removed
            self.prompt_kept = length
        self._decode_all()

    def _decode_all(self) -> None:
        # Healing spells the end of the prompt again, with other tokens.
        data, removed = bytes(self._data), self._removed
        data = b"" if removed.startswith(data) else data.removeprefix(removed)
        self._decoder.reset()
        self.text = self._decoder.decode(data)


class Transcript:
    def __init__(self, run_id: str, prompt: list[int], vocabulary: Vocabulary) -> None:
        self._run_id = run_id
        self.vocabulary = vocabulary
        self._forks = [_Fork(prompt, vocabulary)]
        self._variables: dict[str, bytearray] = {}
        self._versions: Counter[str] = Counter()
        self._usage = events.Usage()
        self._outcome: dict[str, Any] = {}
        self.warnings: list[str] = []  # about the request itself

    @property
    def prompt(self) -> list[int]:
        return self._forks[0].prompt

    def add(self, report: events.Report) -> list[wire.RunDelta | wire.AskEvent]:
        # An event lists its forks by index, and clients apply the writes in the order listed.
        told, start = [], 0
        writers: dict[str, int] = {}
        for position, event in enumerate(report.events):
            if isinstance(event, events.Wrote):
                if writers.get(event.write.name, 0) > event.seq_id:
                    told += self._add(events.Report(report.events[start:position], {}, self._usage))
                    start, writers = position, {}
                writers[event.write.name] = event.seq_id
        return told + self._add(msgspec.structs.replace(report, events=report.events[start:]))

    def _add(self, report: events.Report) -> list[wire.RunDelta | wire.AskEvent]:
        deltas: dict[int, wire.ForkDelta] = {}
        asks = []
        for event in report.events:
            delta = deltas.setdefault(event.seq_id, wire.ForkDelta(event.seq_id))
            if isinstance(event, events.Branched):  # or a child could come before its parent
                deltas.setdefault(event.parent, wire.ForkDelta(event.parent))
            if isinstance(event, events.Asked):
                value = _json(event.json)
                asks.append(wire.AskEvent(self._run_id, event.ask_id, event.seq_id, value))
            else:
                self._apply(event, delta)
        for index, micros in report.micros.items():
            deltas.setdefault(index, wire.ForkDelta(index)).micros = micros
        for index, delta in deltas.items():
            fork = self._forks[index]
            delta.token_ids = fork.tokens[fork.reported :]
            fork.reported = len(fork.tokens)
        self._usage = report.usage
        if report.done:
            self._outcome = outcome_fields(report.outcome)
            self._outcome["warnings"][:0] = self.warnings
        forks = [deltas[index] for index in sorted(deltas)]
        return [wire.RunDelta(forks, self._wire_usage(), **self._outcome), *asks] if forks else []

    def cut_short(
        self, reason: events.FinishReason, error: str
    ) -> list[wire.RunDelta | wire.AskEvent]:
        """End the forks of a run that will report no more."""
        live = (index for index, fork in enumerate(self._forks) if not fork.finish_reason)
        ends: list = [events.Finished(index, reason, error) for index in live]
        return self.add(events.Report(ends, {}, self._usage))

    def result(self, model: str) -> wire.RunResult:
        forks = [
            wire.ForkResult(i, f.text, f.tokens, "".join(f.logs), f.error, f.finish_reason)
            for i, f in enumerate(self._forks)
        ]
        variables = {k: v.decode(errors="replace") for k, v in self._variables.items()}
        return wire.RunResult(
            self._run_id, model, forks, variables, self._wire_usage(), **self._outcome
        )

    def _wire_usage(self) -> wire.Usage:
        return wire.Usage(cost=self._usage.cost, **msgspec.structs.asdict(self._usage))

    def _apply(self, event: events.Event, delta: wire.ForkDelta) -> None:
        if isinstance(event, events.Branched):
            self._forks.append(self._forks[event.parent].child())
        fork = self._forks[event.seq_id]
        match event:
            case events.Branched(_, parent):
                delta.parent, delta.text = parent, fork.text
                delta.parent_pieces = self._forks[parent].num_pieces
            case events.PromptSet(index, tokens):
                delta.backtrack += fork.reported
                self._forks[index] = _Fork(tokens, self.vocabulary)
                self._forks[index].logs = fork.logs
            case events.Spliced(_, backtrack):
                unreported = len(fork.tokens) - fork.reported
                retracted = max(0, backtrack - unreported)
                delta.backtrack += retracted
                fork.reported -= retracted
                delta.pieces.append(piece := fork.splice(event))
                delta.text += BACKTRACK_MARK + piece.text if backtrack else piece.text
            case events.Logged(_, text):
                fork.logs.append(text)
                delta.logs += text
            case events.Wrote(_, write):
                self._write(write)
                fields = {**msgspec.structs.asdict(write), "value": write.value.hex()}
                self._versions[write.name] += 1
                delta.storage.append({"WriteVar": fields | {"version": self._versions[write.name]}})
            case events.Finished(index, reason, error):
                if tail := fork.flush():
                    delta.pieces.append(wire.Piece("sampled", 0, 0, [], tail))
                    delta.text += tail
                fork.finish_reason = delta.finish_reason = reason
                fork.error = delta.error = error
                if error:
                    self._apply(events.Logged(index, error.rstrip("\n") + "\n"), delta)

    def _write(self, write: WriteVar) -> None:
        value = self._variables.setdefault(write.name, bytearray())
        value[len(value) if write.op == "Append" else 0 :] = write.value


def outcome_fields(outcome: events.Outcome) -> dict[str, Any]:
    return {
        "result": outcome.result and _json(outcome.result),
        "results": [json and _json(json) for json in outcome.results],
        "warnings": list(outcome.warnings),
    }


def _json(encoded: bytes) -> Any:
    try:
        return msgspec.json.decode(encoded)
    except (ValueError, RecursionError):
        # Well-formed, but beyond what Python holds: 1e999, invalid UTF-8, very deep nesting.
        return encoded.decode(errors="replace")

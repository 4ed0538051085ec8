"""Runs the steps.

Steps overlap. While the current one may end, the next is in reach too, and so on: together they
are the chain. The model samples from the union of their masks, and the token goes to the last
step that allows it, which ends all before it. The chain passes a `Wait` only when its variables
are set, and offers EOS only when it reaches `Stop`. Reaching a `Fork`, or a `Fixed` with
`following`, ends the steps before it at once.
"""

from collections import deque
from dataclasses import dataclass

from vllm_aici import protocol
from vllm_aici.controller.link import Link
from vllm_aici.errors import ControllerError
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.protocol import Lease, Program, Splice, allows
from vllm_aici.runtimes.declctrl import syntax
from vllm_aici.runtimes.declctrl.expressions import evaluate
from vllm_aici.runtimes.declctrl.syntax import Fixed, Fork, Node, Stop, TextStep, Wait
from vllm_aici.runtimes.declctrl.writers import Writer, make_writer
from vllm_aici.vocabulary import Vocabulary


def preload(vocabulary: Vocabulary) -> None:
    """Importing this module has loaded all that a run needs."""


def run(link: Link, program: Program) -> None:
    steps = syntax.parse(program.source)
    try:
        Interpreter(link, steps).run()
    except (ValueError, RuntimeError) as error:  # a bad pattern, or a refusal from the host
        raise ControllerError(str(error)) from None


@dataclass
class Pending:
    step: Node
    writer: Writer | None = None  # from when the step first comes into reach
    begun: bool = False


class Interpreter:
    def __init__(self, link: Link, steps: list[syntax.Step]) -> None:
        self._link = link
        self._pending = deque([*(Pending(step.node) for step in steps), Pending(Stop())])
        self._labels = {syntax.PROMPT_LABEL: 0}
        self._followed = self._labels_followed()

    def run(self) -> None:
        while True:
            match self._pending[0].step:
                case Stop():
                    return
                case Fork(branches):
                    self._fork(branches)
                case Wait(names):
                    self._link.call(protocol.WaitVars(names), protocol.Resumed)
                    self._pending.popleft()
                case _:
                    self._write()

    def _fork(self, branches: list[list[syntax.Step]]) -> None:
        group = self._link.fork(len(branches))
        branch = branches[group.index(self._link.seq_id)]
        self._pending.popleft()
        self._pending.extendleft(Pending(step.node) for step in reversed(branch))
        self._followed = self._labels_followed()

    def _write(self) -> None:
        self._begin(len(self._link.tokens))
        writer = self._writer(self._pending[0])
        if writer.must_end():
            self._end(1, len(self._link.tokens))
        elif forced := writer.forced():
            self._link.splice(Splice(0, forced))
            for token in forced:
                writer.take(token, b"")
        else:
            self._advance_chain()

    def _advance_chain(self) -> None:
        masks: dict[int, bytes] = {}  # by position in the chain
        lease = self._writer(self._pending[0]).lease(self._link.request.max_tokens)
        for position, pending in enumerate(self._pending):
            match pending.step:
                case Stop():
                    masks[position] = self._link.vocabulary.eos_mask
                    break
                case Fork() | Fixed(following=str()) if not pending.begun:
                    self._end(position, len(self._link.tokens))
                    return
                case Wait(names):
                    if any(self._read(name) is None for name in names):
                        lease = None  # the chain grows once they are set
                        break
                case _:
                    writer = self._writer(pending)
                    if not writer.must_end():
                        masks[position] = bytes(writer.allowed().bits)
                        if not writer.may_end():
                            break

        first = len(self._link.tokens)
        self._sample(list(masks.values()), lease)
        for index, token in enumerate(self._link.tokens[first:], first):
            self._end(max(position for position in masks if allows(masks[position], token)), index)
            if not isinstance(self._pending[0].step, Stop):
                self._take(token, index)

    def _sample(self, masks: list[bytes], lease: Lease | None) -> None:
        if lease and lease.until:
            # A token that a later step takes changes the chain, so it must be the last.
            lease = Lease(lease.max_tokens, self._union([lease.until, *masks[1:]]), lease.steers)
        held = [position for name, position in self._labels.items() if name in self._followed]
        hold, micros = min(held, default=None), self._link.take_micros()
        then = protocol.foreseen(self._text_after(lease.max_tokens if lease else 1))
        sample = protocol.Sample(
            self._union(masks),
            lease=lease,
            hold=hold,
            edit_likely=bool(then),
            micros=micros,
            then=then,
        )
        self._link.sample(sample)

    def _text_after(self, count: int) -> list[int]:
        """The next step's, if this one ends after `count` tokens and cannot change that text."""
        step = self._pending[1].step
        if not isinstance(step, Fixed) or step.following is not None:
            return []
        is_known = isinstance(step.text.node, syntax.String)
        ends = self._writer(self._pending[0]).ends_after(count)
        return self._writer(self._pending[1]).forced() if is_known and ends else []

    def _union(self, masks: list[bytes]) -> bytes:
        union = TokenSet(self._link.vocabulary.size)
        for mask in masks:
            union.add_mask(mask)
        return bytes(union.bits)

    def _take(self, token: int, index: int) -> None:
        self._begin(index)
        previous = self._link.vocabulary.detokenize(self._link.tokens[index - 1 : index])
        if correction := self._writer(self._pending[0]).take(token, previous):
            self._link.splice(correction)

    def _begin(self, position: int) -> None:
        """Note, once, that the first pending step's output starts at `position`."""
        pending = self._pending[0]
        if pending.begun or not isinstance(pending.step, TextStep):
            return
        pending.begun = True
        if isinstance(pending.step, Fixed) and pending.step.following is not None:
            position = self._go_back(pending.step.following)
        if pending.step.label is not None:
            self._labels[pending.step.label] = position

    def _go_back(self, label: str) -> int:
        if label not in self._labels:
            raise ControllerError(f"the label {label!r} is not in this fork, or was backtracked")
        position = self._labels[label]
        self._labels = {name: at for name, at in self._labels.items() if at <= position}
        self._link.splice(Splice(len(self._link.tokens) - position, []))
        self._followed = self._labels_followed()
        return position

    def _labels_followed(self) -> set[str]:
        """Text from these labels on is held back from OpenAI clients."""
        return syntax.labels_followed(p.step for p in self._pending if not p.begun)

    def _end(self, count: int, position: int) -> None:
        """End the first `count` steps. Those that wrote nothing stand at `position`."""
        for _ in range(count):
            self._begin(position)
            pending = self._pending.popleft()
            if isinstance(pending.step, TextStep):
                output = bytes(self._writer(pending).output)
                for statement in pending.step.stmts:
                    value = self._evaluate(statement.set.expr, output)
                    self._link.call(protocol.WriteVar(statement.set.var, value), protocol.Written)

    def _writer(self, pending: Pending) -> Writer:
        if pending.writer is None:
            assert isinstance(pending.step, TextStep)
            pending.writer = make_writer(pending.step, self._link.vocabulary, self._evaluate)
        return pending.writer

    def _evaluate(self, expr: syntax.Expr, current: bytes | None = None) -> bytes:
        return evaluate(expr, lambda name: self._read(name) or b"", current)

    def _read(self, name: str) -> bytes | None:
        return self._link.call(protocol.ReadVar(name), protocol.Variable).value

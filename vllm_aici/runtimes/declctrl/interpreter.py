"""Runs the steps.

Steps overlap. While the current one may end, the next is in reach too, and so on: together they
are the chain. The model samples from the union of their masks, and the token goes to the last
step that allows it, which ends all before it. The chain passes a `Wait` only when its variables
are set, and offers EOS only when it reaches `Stop`. Reaching a `Fork`, or a `Fixed` with
`following`, ends the steps before it at once.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from vllm_aici import protocol
from vllm_aici.controller.session import Position, Session
from vllm_aici.errors import ControllerError
from vllm_aici.generation import stops
from vllm_aici.generation.machine import Generation
from vllm_aici.protocol import Lease, Program, Sample, Sampled, Splice
from vllm_aici.runtimes.declctrl import syntax
from vllm_aici.runtimes.declctrl.expressions import evaluate, joined
from vllm_aici.runtimes.declctrl.syntax import Choose, Fixed, Fork, Gen, Node, Stop, TextStep, Wait
from vllm_aici.runtimes.declctrl.writers import Offer, Writer, bits
from vllm_aici.vocabulary import Part, Vocabulary


def preload(vocabulary: Vocabulary) -> None:
    """Importing this module has loaded all that a run needs."""


def run(session: Session, program: Program) -> None:
    steps = syntax.parse(program.source)
    session.begin()
    session.undo_heal()
    try:
        Interpreter(session, steps).run()
    except (ValueError, RuntimeError) as error:  # a bad pattern, or a refusal from the host
        raise ControllerError(str(error)) from None


@dataclass
class Pending:
    step: Node
    # From when the step first comes into reach: a `Fixed` step's tokens, or another's writer.
    tokens: list[int] | None = None
    writer: Writer | None = None


@dataclass
class Reach:
    """The steps after the current one that are in the chain."""

    offers: dict[int, int]  # the tokens that begin each, by its place in the chain
    taken_over_by: int = 0  # the place of a step that ends those before it at once
    may_grow: bool = False  # it ends at a `Wait`


class Interpreter:
    def __init__(self, session: Session, steps: list[syntax.AnyStep]) -> None:
        self._session = session
        self._link, self._vocabulary = session.link, session.vocabulary
        self._pending = deque([*(Pending(step.node) for step in steps), Pending(Stop())])
        self._labels = {syntax.PROMPT_LABEL: Position(0)}
        self._start = len(session.tokens)  # of the current step, whose first token may be there
        self._hold_followed()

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
                case Fixed() as step:
                    self._force(step)
                case _:
                    self._generate()

    def _fork(self, branches: list[list[syntax.AnyStep]]) -> None:
        group = self._link.fork(len(branches))
        branch = branches[group.index(self._link.seq_id)]
        self._pending.popleft()
        self._pending.extendleft(Pending(step.node) for step in reversed(branch))
        self._hold_followed()

    def _force(self, step: Fixed) -> None:
        session = self._session
        if step.following is not None:
            if (label := self._labels.get(step.following)) is None:
                problem = "is not in this fork, or was backtracked"
                raise ControllerError(f"the label {step.following!r} {problem}")
            self._start = label.ptr
            self._labels = {name: at for name, at in self._labels.items() if at.ptr <= label.ptr}
        self._set_label()
        tokens, standing = self._tokens(self._pending[0]), len(session.tokens) - self._start
        if step.following is None:
            session.splice(0, tokens[standing:])
        else:
            session.splice(standing, tokens)
        self._end(1, len(session.tokens))
        if step.following is not None:
            self._hold_followed()

    def _generate(self) -> None:
        session, start, writer = self._session, self._start, self._writer(self._pending[0])
        self._set_label()
        instruction = session.instruct(writer.instruction, start)
        previous = self._vocabulary.detokenize(session.tokens[start - 1 : start])
        generation = writer.begin(instruction, previous)
        chain = Chain(self._vocabulary, writer, generation, self._reach, self._text_after)
        if first := session.tokens[start:]:
            chain.take(Sampled(0, first, first[0]))
        session.run(chain, instruction)
        for warning in generation.warnings:
            self._link.warn(warning)
        self._end(chain.steps_ended, start + len(generation.output.tokens))

    def _reach(self) -> Reach:
        offers: dict[int, int] = {}
        for place in range(1, len(self._pending)):
            pending = self._pending[place]
            match pending.step:
                case Fork() | Fixed(following=str()):
                    return Reach(offers, taken_over_by=place)
                case Wait(names):
                    if any(self._read(name) is None for name in names):
                        return Reach(offers, may_grow=True)
                    continue
                case Stop():
                    offer = Offer(bits(self._vocabulary.eos_mask), False)
                case Fixed():
                    tokens = self._tokens(pending)
                    offer = Offer(1 << tokens[0], False) if tokens else Offer(0, True)
                case _:
                    offer = self._writer(pending).opening
            offers[place] = offer.tokens
            if not offer.may_end:
                break
        return Reach(offers)

    def _text_after(self) -> list[int]:
        """The next step's tokens, if the current step cannot change them."""
        step = self._pending[1].step
        is_fixed = isinstance(step, Fixed) and step.following is None
        if is_fixed and isinstance(step.text.node, syntax.String):  # type: ignore[attr-defined]
            return self._tokens(self._pending[1])
        return []

    def _end(self, count: int, position: int) -> None:
        """End the first `count` steps. The current one wrote up to `position`, the rest nothing."""
        for _ in range(count):
            self._set_label()
            step = self._pending.popleft().step
            output = self._vocabulary.detokenize(self._session.tokens[self._start : position])
            self._start = position
            for statement in step.stmts if isinstance(step, TextStep) else ():
                value = joined(self._evaluate(statement.set.expr, output))
                self._link.call(protocol.WriteVar(statement.set.var, value), protocol.Written)

    def _set_label(self) -> None:
        step = self._pending[0].step
        if isinstance(step, TextStep) and step.label is not None:
            self._labels[step.label] = Position(self._start)
            self._hold_followed()

    def _hold_followed(self) -> None:
        """Hold back the text after each label that a step still to come may go back to."""
        followed = syntax.labels_followed(pending.step for pending in self._pending)
        positions = (at.ptr for name, at in self._labels.items() if name in followed)
        self._held = [self._session.add_label(Position(position)) for position in positions]

    def _tokens(self, pending: Pending) -> list[int]:
        if pending.tokens is None:
            assert isinstance(pending.step, Fixed)
            pending.tokens = self._vocabulary.tokenize_parts(self._evaluate(pending.step.text))
        return pending.tokens

    def _writer(self, pending: Pending) -> Writer:
        if pending.writer is None:
            assert isinstance(pending.step, Choose | Gen)
            pending.writer = Writer(self._vocabulary, pending.step, self._evaluate)
        return pending.writer

    def _evaluate(self, expr: syntax.Expr, current: bytes | None = None) -> list[Part]:
        return evaluate(expr, lambda name: self._read(name) or b"", current)

    def _read(self, name: str) -> bytes | None:
        return self._link.call(protocol.ReadVar(name), protocol.Variable).value


class Chain:
    """The current step's machine, with the first tokens of the later steps in place of its EOS."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        writer: Writer,
        generation: Generation,
        reach: Callable[[], Reach],
        text_after: Callable[[], list[int]],
    ) -> None:
        self.bans = generation.bans
        self.steps_ended = 1  # with the current one, once it has stopped
        self._vocabulary = vocabulary
        self._writer = writer
        self._generation = generation
        self._reach = reach
        self._text_after = text_after
        self._offers: dict[int, int] = {}  # of the later steps, in the last `Sample`
        self._is_private = False  # the last `Sample` only informs the machine
        self._correction: Splice | None = None  # of the last token, which the machine never saw

    @property
    def stop(self) -> stops.Stop | None:
        return self._generation.stop

    def next(self) -> Splice | Sample | stops.Stop:
        generation = self._generation
        if correction := self._correction:
            self._correction = None
            return correction
        while isinstance(action := generation.next(), Sample):
            self._is_private = action.private
            if action.private or action.at_limit:
                break
            offer = self._writer.offer(action, generation)
            reach = self._reach() if offer.may_end and offer.tokens else Reach({})
            if offer.tokens and not reach.taken_over_by:
                return self._widened(action, offer.tokens, reach)
            if generation.end():
                self.steps_ended = reach.taken_over_by or 1
        return action

    def take(self, sampled: Sampled) -> None:
        generation = self._generation
        if self._is_private:
            generation.take(sampled)
            return
        *rest, last = sampled.tokens
        takers = [place for place, tokens in self._offers.items() if tokens >> last & 1]
        if not takers:
            tokens = self._writer.corrected(generation.output, sampled.tokens)
            if tokens != sampled.tokens:
                self._correction = Splice(1, tokens[len(rest) :])
            generation.take(replace(sampled, tokens=tokens))
            return
        expected = generation.output.tokens + rest
        if rest:
            generation.take(replace(sampled, tokens=rest, steps=sampled.steps[:-1]))
        if generation.output.tokens == expected and generation.end():
            self.steps_ended = takers[-1]
        else:  # a check has sent the step back, so it cannot end here
            self._correction = Splice(1, [])

    def _widened(self, sample: Sample, tokens: int, reach: Reach) -> Sample:
        self._offers, later = reach.offers, 0
        for offered in reach.offers.values():
            later |= offered
        output, mask_from = self._generation.output, self._vocabulary.mask_from
        lease, ends = sample.lease, self._writer.lease_ends(output)
        if lease is None or lease.until is None or ends is None or reach.may_grow:
            lease = None
        else:  # a token that a later step takes changes the chain, so it must be the last
            until = mask_from(bits(lease.until) | ends | later)
            lease = Lease(lease.max_tokens, until, lease.steers)
        count = output.count + (lease.max_tokens if lease else 1)
        is_last = count == self._writer.instruction.max_tokens
        then = protocol.foreseen(self._text_after()) if is_last else []
        return replace(
            sample,
            mask=mask_from(tokens | later),
            lease=lease,
            then=then,
            edit_likely=sample.edit_likely or bool(then),
            # Masks for drafts, and a replay that skips samples, would both miss the later steps.
            reads_drafts=False,
            continues=False,
        )

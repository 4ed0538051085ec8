"""Joins the generation machine to the watches in force, whose verdicts it carries out."""

from collections.abc import Callable

from msgspec import structs

from vllm_aici.controller.session import Session
from vllm_aici.generation.constraints import Constraint
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.retries import DeadEnd
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Sample, Sampled, Splice


class Watched:
    """A generation whose watches have their say before each `Sample`, and before it ends."""

    def __init__(self, session: Session, generation: Generation, instruction: Generate) -> None:
        self.bans = generation.bans
        self.reason = ""  # of the latest verdict, for the `Splice` that carries it out
        self._session = session
        self._generation = generation
        self._instruction = instruction
        self._repair: tuple[Constraint, bytes, float | None] | None = None
        self._give_up: Callable[[], None] | None = None  # of the watch that last refused a text

    @property
    def stop(self) -> Stop | None:
        return self._generation.stop

    @property
    def is_constrained(self) -> bool:
        return self._generation.constraint is not None

    @property
    def floor(self) -> int:
        """The first position that can still change."""
        return max(self._session.settled, self._instruction.start)

    def next(self) -> Splice | Sample | Stop:
        while True:
            try:
                action = self._generation.next()
            except DeadEnd:
                if not (give_up := self._give_up):
                    raise
                self._give_up = None
                self._generation.relent()
                give_up()
                continue
            reason, self.reason = self.reason, ""
            if isinstance(action, Splice):
                return structs.replace(action, reason=action.reason or reason)
            if isinstance(action, Sample) and action.private:
                return action
            if self._repair and self.stop is None:
                self._write_repair(*self._repair)
                continue
            self._repair, ends = None, self.stop is not None and not self._goes_on(action)
            watches = reversed(self._session.watches)
            if not any(watch.look(self, self.stop, ends) for watch in watches):
                self.reason = ""
                return action

    def take(self, sampled: Sampled) -> None:
        self._generation.take(sampled)

    def revise(self, position: int, tokens: list[int]) -> None:
        self._generation.revise(self._count(position), tokens)

    def refuse(self, position: int, only_one: bool, give_up: Callable[[], None]) -> None:
        """If no other text turns out to be possible, it is allowed again, after `give_up`."""
        self._give_up = give_up
        first, end = self._count(position), len(self._generation.output.tokens)
        self._generation.refuse(first, min(first + 1, end) if only_one else end, self.reason)

    def follow(self, constraint: Constraint, closer: bytes, temperature: float | None) -> None:
        """Once the machine has gone back, write on under `constraint`, and then add `closer`."""
        self._repair = constraint, closer, temperature

    def _count(self, position: int) -> int:
        return min(position - self._instruction.start, len(self._generation.output.tokens))

    def _goes_on(self, action: Sample | Stop) -> bool:
        """Whether more of the reply will follow: the program drops EOS, or has text to add."""
        instruction, eos = self._instruction, self._session.vocabulary.eos_ids[0]
        drops_eos = eos in instruction.stop_ids and not instruction.keep_stop
        return isinstance(action, Stop) and (drops_eos or bool(instruction.followed_by))

    def _write_repair(self, constraint: Constraint, closer: bytes, heat: float | None) -> None:
        session, self._repair = self._session, None
        start, sampling = len(session.tokens), self._instruction.sampling
        for watch in session.watches:
            watch.hold_all_from(start)
        # If it ran into the request's limit, the fork would end with text that no watch has seen.
        room = session.tokens_left() - len(session.vocabulary.tokenize(closer))
        instruction = session.instruct(
            Generate(
                stop_ids=tuple(session.vocabulary.eos_ids),
                keep_stop=False,
                followed_by=closer if room >= 0 else b"",
                max_tokens=max(0, room),
            )
        )
        sampling = sampling if heat is None else structs.replace(sampling, temperature=heat)
        instruction = structs.replace(instruction, sampling=sampling)
        session.is_repairing = True
        try:
            session.run(Generation(session.vocabulary, instruction, constraint), instruction)
        finally:
            session.is_repairing = False
        tokens = session.tokens[start:]
        self._generation.take(Sampled(0, tokens, tokens[-1] if tokens else -1, retold=True))
